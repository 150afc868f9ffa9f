"""Provide Inspect's sandbox `vm`, which gives each sample a VM of its own.

Start at `provider.py`, which implements Inspect's interface. Its requests go through `session.py`, which owns the
sample's VM. `shared_state.py` holds the pinned images and snapshots that all sessions of a process share.
`final_files.py` saves and restores an episode's changed files, and `file_inspector.py` examines them from outside the
container. `commands.py` runs one command, and `piped_commands.py` talks to one while it runs.
`tools/` makes Inspect's own tools and the coding agents quick. `shells/` lets the user in.

`faults/` finds the failures that are not the model's, partly from the requests that `request_journal.py` has kept.
"""
