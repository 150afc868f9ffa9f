"""The driver is the one process that plans a sweep, hands its jobs to workers, and stores the results.

It starts no VM itself. Start at `operations/run_sweep.py`, which joins the parts below for `vmsweep run`.

- `operations/` has one module for each thing that a driver can be asked to do.
- `settings/` turns what the user typed into a validated `Sweep`, and `plan/` expands that into cells and their rows.
- `folder/` reads and writes the sweep's folder, and fits a plan to what earlier runs have stored there.
- `jobs/` decides which jobs are still needed, and `dispatch/` runs them on Ray's workers.
- `models/` checks the models before the start, and keeps their calls within rate limits.
- `board/` serves the message board that episodes may share.
- `results/` derives Inspect logs and results.json from the stored attempts, and `report/` makes the report from logs.

`progress.py` holds the counts and events of a running sweep, and `driver_log.py` writes driver.log.
"""
