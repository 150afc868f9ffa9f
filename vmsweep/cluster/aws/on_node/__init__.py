"""The code that runs on the cluster's own EC2 instances. Start with `main.py`, which is each node's main process.

On the head, Ray's autoscaler launches workers through `node_provider.py`, and `launch_refusals.py` tells the sweeps
when AWS refuses one. On a spot worker, `spot_notices.py` watches for an interruption.
"""
