"""What a task's own code does in a sample's sandbox, as opposed to what the agent does.

Start with `commands.py`, which runs set-up steps and tests. `uploads.py` copies a task's files in. `projects.py`
describes a folder of code that an agent edits, protects its tests, and tests a submission in a fresh sandbox. The
sandbox itself is implemented in `vmsweep/workers/sandbox/`.
"""
