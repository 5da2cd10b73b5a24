"""Masks as values, and the patterns that make them."""
