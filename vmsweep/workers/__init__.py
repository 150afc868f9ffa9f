"""Run a sweep's jobs on a node of the Ray cluster.

Start at `actor.py`, the worker that the driver calls, which lives in the Ray actor of `process.py`. It hands each job
to `jobs/`, which runs it as a sample of an Inspect eval, and `context/` holds the job's state meanwhile. `sandbox/` is
the Inspect sandbox provider, `vm/` drives QEMU for it, and `density/` keeps a node's VMs from harming each other.
`replay/` records the model's replies, and replays them to resume or branch an episode.

`anchor.py` is the small actor that claims a node for a sweep. `shell.py`, `prebuild.py` and `doctor/` serve the
commands that use VMs outside a sweep.
"""
