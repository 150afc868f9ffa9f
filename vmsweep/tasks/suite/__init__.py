"""The task `suite`, which runs the cases of a YAML file and checks each one deterministically.

A case has a command, a prompt for an agent, or both. Start with `cases.py`, which defines and reads the file's format.
`task.py` turns each case into a sample. `run_case.py` runs a case in its sandbox, `checks.py` compares text with what
the case expects, and `grader.py` gives the scores.
"""
