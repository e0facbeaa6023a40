"""Speed and memory figures. Run `python -m benchmarks`, or `make bench`."""
