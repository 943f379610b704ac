"""From class probabilities and a lesion summary to a diagnosis, or an abstention."""
