"""What a task and the engine offer each other. `tasks` implements these interfaces, and never imports the engine.

To add a benchmark, start at `benchmark.py` and `grader.py`. `workspace.py` is what the VM offers a task beyond
Inspect's sandbox interface, and `composition.py` lets a task describe a sandbox that has no compose file.
"""
