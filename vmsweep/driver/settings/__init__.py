"""Turn what a user typed, in flags, a sweep file or Python, into one validated `Sweep`.

Start at `sweep_settings.py`, which declares `Sweep`. `resolving.py` validates a sweep and lays flags over it, and
`sweep_file.py` reads one from YAML or JSON. The other files each read one kind of value.
"""
