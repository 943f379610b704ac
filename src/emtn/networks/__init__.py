"""EMTN, its baselines and its teacher, in PyTorch."""
