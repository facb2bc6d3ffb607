"""Benchmarks of what the models detect."""
