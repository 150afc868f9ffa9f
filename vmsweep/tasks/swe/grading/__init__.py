"""Grade a SWE submission in fresh VMs, and find out whether a pass came from a cheat.

Start with `grader.py`, which chooses an episode's grade jobs. `grade_runs.py` makes the test runs of one job, with the
help of four pure modules: `canaries.py`, `changed_files.py`, `suspects.py` and `special_cases.py`. `stored_signs.py`
finds the cheats that need no further run. `validation.py` checks that a row can measure anything, and
`official_reports.py` exports results in the official harness's formats. docs/internals/cheat-detection.md explains the
method.
"""
