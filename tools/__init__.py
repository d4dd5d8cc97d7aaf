"""Programs for the tests and benchmarks."""
