"""A config and a thin subclass for each of TRL's trainers."""
