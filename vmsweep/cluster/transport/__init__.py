"""The client's side of the connection to an RPC server on another machine. Start with `rpc_client.py`.

`via_dashboard.py` carries the same calls through a Ray dashboard. `python_packages.py` works out which packages a node
needs, and `upload.py` sends them and has them installed.
"""
