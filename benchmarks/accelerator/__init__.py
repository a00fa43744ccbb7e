"""``python -m benchmarks --accelerator``: timings on a GPU, or static costs without one."""
