"""Benchmarks of c3vd-build against the scripts that it replaces."""
