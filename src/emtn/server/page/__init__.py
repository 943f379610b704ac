"""The browser interface of the worklist."""
