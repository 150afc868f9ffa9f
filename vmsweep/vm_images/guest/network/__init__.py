"""The guest's half of the sandbox's network.

The VM has no network card. Start reading at `interception.py`, which catches outgoing connections so that the host's
filter can allow or refuse them. `local_attempts.py` records the attempts that end inside the guest.
"""
