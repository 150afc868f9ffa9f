"""Decide which jobs a sweep still needs, in what order they run, and what each result means. Nothing here uses Ray.

Start at `source.py`. A `JobSource` offers pending jobs to the dispatcher and records their results, and there is one
for each operation: `episode_jobs.py`, `score_jobs.py` and `check_jobs.py`. `handlers.py` says what follows each kind
of job in a run. `scheduler.py` and `budget.py` are pure, and choose which of the offered jobs starts next.
"""
