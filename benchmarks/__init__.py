"""Benchmarks and studies; none of this is installed with the package."""
