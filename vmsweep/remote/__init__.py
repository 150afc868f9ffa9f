"""Run a sweep on a cluster or keep it in an S3 bucket, while the user's machine keeps a copy of its folder.

Start at `submit.py`, the client's half of a remote run. It chooses files with `bundle.py` and variables with
`environment.py`, sends an `order.py`, and then follows the run with `follow_run.py`. `head_main.py` is the other half,
which runs on the cluster's head and checks with `same_data.py` that the tasks load the same data there.
`buckets.py`, `bucket_lease.py` and `bucket_run.py` keep a folder in S3. `remote_shell.py` serves `vmsweep shell`, and
`cluster_ops.py` serves `vmsweep cluster`.
"""
