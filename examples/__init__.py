"""Runnable examples. The tests and benchmarks import them."""
