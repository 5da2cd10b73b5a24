"""Speed and memory of attnmask beside its peers. Run `python -m benchmarks --help`."""
