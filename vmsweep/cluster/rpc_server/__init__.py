"""The RPC server, which is the program that acts for vmsweep on another machine.

The client sends this folder at each connection, so both ends always have the same version. It runs where vmsweep is not
installed, and therefore uses only the standard library and relative imports. The one exception is `mailbox.py`, which
runs as a Ray job and imports Ray.

Start with `server.py`. A call such as `runs.poll` names a module and one of its functions. `blobs.py` receives files,
`software.py` installs packages, `nodes.py` starts and stops Ray, `runs.py` starts and follows drivers, and
`folder_sync.py` copies a sweep's folder.
"""
