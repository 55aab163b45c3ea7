"""A task owns its data, prompt, grader and metrics."""
