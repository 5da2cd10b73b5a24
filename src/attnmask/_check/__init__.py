"""Finds leaks by changing hidden tokens and watching the outputs that must not move."""
