"""The public operations. Each checks its arguments, then hands them to its input's backend."""
