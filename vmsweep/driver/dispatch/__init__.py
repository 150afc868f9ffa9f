"""Get workers from Ray, hand them jobs, and take in what they send back. This is the only part of the driver on Ray.

Start at `loop.py`, which is the driver's main loop. `pool_session.py` and `startup.py` come before it: they make the
actors in `ray_actors.py`, and prepare the first worker. `membership.py` decides which nodes the sweep keeps,
and `admission.py` how many jobs each of them can take. `model_gate.py` answers the workers' requests to call a model.
"""
