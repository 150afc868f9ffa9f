"""Start Ray, or connect to a Ray that is running. Start with `local.py`.

A driver gets its Ray in one of three ways. `local.py` starts a private one, `attached.py` uses the one that the user's
program has connected to, and `on_head.py` joins a cluster from its head. `node_main.py` keeps Ray running on a node of
a cluster that vmsweep made.
"""
