"""Define what a task and the engine offer each other. `tasks` builds on these interfaces, and never imports the engine.

To add a benchmark, start at `benchmark.py` and `grader.py`. `workspace.py` is what the VM offers a task beyond
Inspect's sandbox interface, and `composition.py` lets a task describe a sandbox that has no compose file.
`board_access.py` connects a task's tools to the message board. The other files hold rules that both sides apply: the
names of the splits, which connections a VM may make, and which failed connections spoil an episode.
"""
