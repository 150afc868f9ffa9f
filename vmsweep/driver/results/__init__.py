"""Derive each cell's Inspect log, and results.json, from the attempts in a sweep's folder.

Start at `result_writer.py`. For each cell it takes the episodes' samples from `log_samples.py`, has `eval_writer.py`
put them in the log, and gets the counts and metrics from `cell_summary.py`. `conduct.py` and `statistics.py` compute
the rates of cheating, for the report too. `stored_sweep.py` opens a sweep from its folder alone, for the commands that
do not load its task.
"""
