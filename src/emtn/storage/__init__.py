"""Output directories, serialization and migrations of stored formats."""
