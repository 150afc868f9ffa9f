"""Find the failures in a working sandbox that are not the model's, and so must not be scored.

`fault_recorder.py` records whose fault a failure is, and `damage.py` recognises a limit that vmsweep chose.
`network_blame.py` decides whether a blocked connection spoilt a score, and may repeat the scorer's requests in a fresh
VM with `scorer_rerun.py`.
"""
