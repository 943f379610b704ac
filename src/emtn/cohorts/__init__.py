"""Cohort files, discovery, splits and public data sets."""
