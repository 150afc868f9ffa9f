"""Everything about the machines that a sweep runs on: making a cluster, reaching its head, and starting Ray.

Start with `backend.py`, the protocol that each kind of cluster implements, and `kinds.py`, which lists the kinds.
`registry.py` saves clusters, and `head_access.py` connects to the head of whatever `--cluster` names.

vmsweep acts on another machine through a small program, `rpc_server/`, which `transport/` sends there and calls.
`ray_runtime/` starts Ray and connects to it. `install-system.sh` installs the system packages that a worker needs.
"""
