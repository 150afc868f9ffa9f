"""The guest agent, which is the program that runs inside every VM and carries out the host's requests.

This folder is copied onto a disk as the package `agent` and runs on Debian's Python, so it imports nothing else from
vmsweep. The host imports only `frames`, which defines the wire format. `boot.sh` starts Docker and then the guest
agent.

Start reading at `__main__.py`, which maps each request to a function. `engine.py` loads images and starts services,
`builds.py` builds Dockerfiles, `containers.py` tracks the running containers, and `machine.py` handles disks and
snapshots.
"""
