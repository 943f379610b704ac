"""Augmentation and synthesis: batched, fixed-shape operations on the training device."""
