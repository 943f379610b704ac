"""Migrations of stored formats, one module per store.

A migration works on plain dictionaries and frozen constants. It imports nothing outside `core`
and `storage`, so that a change to a live rule cannot change how a stored file is read.
"""
