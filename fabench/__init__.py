"""Benchmarking and profiling for fused multi-query attention."""
