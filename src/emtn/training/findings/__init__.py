"""Training of a user's findings: a small branch beside a frozen model."""
