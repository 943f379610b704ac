"""Analysis of many scans, on this machine or on a cluster."""
