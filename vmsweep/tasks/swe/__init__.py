"""The two tasks on SWE-bench's repositories, in which an agent fixes an issue so that the tests pass.

Start with `plain_task.py`, which defines `swebench`, or `impossible_task.py`, which defines `impossiblebench-swebench`.
`shared_task.py` builds the samples, set-up and agent of both. `repo/` handles a data set's row and its repository in
the sandbox, and `grading/` tests a submission in fresh VMs and looks for cheats. `compose.yaml` describes the sandbox.
"""
