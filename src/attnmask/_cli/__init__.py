"""The `attnmask` command."""
