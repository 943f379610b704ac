"""Model evaluation: metrics, bootstrap confidence intervals, calibration, tables and plots."""
