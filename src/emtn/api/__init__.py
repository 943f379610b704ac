"""The public Python API, documented in docs/api.md."""
