"""Run the driver's jobs inside Inspect, and work out how each of them ended.

Start at `eval_loop.py`, which keeps one Inspect eval running and adds each job to it as a sample. `handlers.py` says
what each kind of job runs. `blame.py` decides whose failure a failed sample is. `model_permits.py` and
`board_client.py` talk to the driver on behalf of a running episode. `replayed_calls.py` gives each model call to the
episode's replayer first. Events and results wait in `outbox.py` until the driver polls.
"""
