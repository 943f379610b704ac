"""Longitudinal comparison: registration, and the change between two scans of one patient."""
