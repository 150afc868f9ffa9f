"""Examine this machine for `vmsweep doctor`.

Start with `checks.py`, which runs the checks in order. Its last step is `escape_probes.py`, which starts real VMs with
the privileged container of `escaped.yaml` and tests that they contain it. `timing.py` measures the VMs' speed.
"""
