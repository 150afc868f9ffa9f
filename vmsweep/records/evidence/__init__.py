"""Define the evidence that a task stores with a sample, and from which the driver derives the verdicts.

Start at `runs.py`, which has the submissions and the runs of the tests. `cheats.py` names the kinds of cheat, and
`forgery.py` has the evidence on whether an agent forged a verifier's result.
"""
