"""Read-only checks that run before anything is created on AWS, and in a dry run.

Start with `account_check.py`, which looks up the subnets, the instance types and the image. From those, `quotas.py`
works out whether the cluster fits the account, and `prices.py` what it costs.
"""
