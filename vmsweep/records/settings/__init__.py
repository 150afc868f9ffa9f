"""Declare the settings that say how a sweep is run. The flags, the sweep file and the Python API all come from them.

Start at `run_settings.py`, which declares each setting once. `declaration.py` has the means to declare one, and
`value_types.py` has the types of the values.
"""
