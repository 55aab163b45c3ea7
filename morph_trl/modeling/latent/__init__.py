"""Latent reasoning: a few continuous steps between a prompt and its answer."""
