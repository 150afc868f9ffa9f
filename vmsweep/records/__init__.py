"""Define the data that passes between the driver, the workers and the tasks, or that a sweep's folder stores.

Start at `jobs.py`, which has what the driver sends to a worker and what comes back. `events.py`, `model_calls.py` and
`board.py` have the messages that are sent while a job runs. `settings` declares a sweep's settings, `sandbox` describes
its VMs, and `evidence` holds what the verdicts are derived from. Many of these records are stored or hashed, so
renaming one of their fields can break existing sweep folders.
"""
