"""Look after the services of the models that a sweep calls, from the driver's side.

Before a sweep starts, `startup_check.py` makes one short call to each model, including the judges and other models that
`task_models.py` finds in a task. While it runs, workers ask the driver for a permit before each model call. Start at
`permits.py`, which answers them. It uses `rate_limits.py` to limit the calls at once, and `outages.py` to notice a
service that has stopped answering.
"""
