"""Training data: the slice cache, the slice store and batch sampling."""
