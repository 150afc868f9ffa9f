"""Implement the `vmsweep` command: parse the arguments, call the rest of the package, and print the results.

Start at `main.py`, and then read one file of `commands`. `options.py` makes the flags from the settings' declarations,
and `sweep_flags.py` and `flag_values.py` turn their values into a `Sweep`. `run_and_print.py` runs an operation, with
`progress_display.py` and `tables.py` for its output. `env_file.py` loads the keys, and `terminal_relay.py` serves
`vmsweep shell`. `inspect_trials.py` is a separate program, which checks an untested version of Inspect.
"""
