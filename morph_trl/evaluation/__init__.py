"""Generating, scoring, intervals and pair mining."""
