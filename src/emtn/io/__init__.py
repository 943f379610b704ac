"""Readers of scans and masks."""
