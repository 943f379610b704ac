"""Lobes, fissures, airways and vessels."""
