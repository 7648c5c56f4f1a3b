"""Benchmarks that anyone can rerun. docs/performance.md has their results."""
