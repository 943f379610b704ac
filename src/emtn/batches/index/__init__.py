"""index.html, the cohort page on which a batch's results are reviewed."""
