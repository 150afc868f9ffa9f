"""The agent that runs inside every VM, on Debian's Python.

This folder is copied onto a disk as the package `agent`, so it imports nothing else of vmsweep.
The host imports only `frames`.
"""
