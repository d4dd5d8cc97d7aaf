"""vLLM's real server on a CPU, for the tests and the benchmarks.

A plug-in stands in for a GPU. It makes the copies between the engine's cache and host memory, and
supplies the few kernels that the newest vLLM has and the CPU build lacks.
"""
