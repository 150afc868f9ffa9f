"""The task `harbor`, which runs Harbor task folders, such as those of Terminal-Bench 2.

Start with `task.py`. It finds the folders with `sources.py`, and `rows.py` turns each folder into a sample.
`library.py` holds every call of the inspect-harbor package. In the sandbox, `verifier.py` runs the set-up, the solution
and the tests, and `rewards.py` parses the reward files that the tests write. `grader.py` validates tasks and scores
episodes.
"""
