"""Clusters of hosts that the user can log in to. Start with `backend.py`, and then read `hosts.py`.

`connecting.py` logs in with paramiko, so the client needs no `ssh` program. `config.py` and `host_keys.py` read the
user's OpenSSH files for it.
"""
