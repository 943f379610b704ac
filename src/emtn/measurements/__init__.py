"""Quantitative measurements from a scan and its masks. No module here runs the main network."""
