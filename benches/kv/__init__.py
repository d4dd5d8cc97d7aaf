"""The benchmarks of the KV interface. Run them by `make bench-kv`."""
