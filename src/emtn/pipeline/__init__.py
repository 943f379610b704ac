"""The scan job and quality control shared by batch and server."""
