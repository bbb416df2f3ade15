"""Benchmarks beside the fastest peers. Run them with `make bench`."""
