"""Benchmarks of every feature. A peer is another library that does the same computation."""
