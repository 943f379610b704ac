"""report.html: a self-contained page with the measurements and a three-plane viewer."""
