"""The benchmarks of writable mounts. Run them by `make bench-writes`."""
