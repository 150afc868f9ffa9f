"""Measure vmsweep's speed, its memory and the accuracy of its statistics.

`make bench` runs every benchmark, and `python -m benchmarks.NAME` runs one. docs/reference/performance.md has the
figures.

- `sandbox` compares the VM sandbox with Inspect's Docker sandbox.
- `density` counts the episodes that one machine holds, and `startup` times the start of a sweep.
- `grading` and `forgery` time the cheat checks for LiveCodeBench and for Harbor.
- `sweeps` times whole sweeps of the tasks in `tasks`, and `simulation` runs the scheduler on a simulated cluster.
- `replay` measures recording, resuming and branching.
- `reports` times the report, export and rescoring of a large sweep.
- `coverage` checks that the report's confidence intervals hold the true value as often as they should.
"""
