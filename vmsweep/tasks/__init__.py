"""Benchmarks, as plain Inspect tasks with pure verdict functions. They know nothing of Ray."""
