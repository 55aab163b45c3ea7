"""Flags in, tables or JSON out."""
