"""Indexes downloaded data sets as cohorts."""
