"""One stage from a config, stages in sequence, and the run report."""
