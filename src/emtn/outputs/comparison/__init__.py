"""comparison.json and comparison.html: the outputs of a longitudinal comparison."""
