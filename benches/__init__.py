"""Benchmarks. Run them by `make bench`."""
