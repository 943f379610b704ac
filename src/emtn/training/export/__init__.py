"""Export of a training run to a model directory that runs without PyTorch."""
