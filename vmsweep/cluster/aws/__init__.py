"""Autoscaling clusters on EC2. Start with `backend.py`, and then read `bring_up.py`.

`preflight/` checks the settings against the account. `resources.py` creates the bucket, the security group and the
roles, whose rights `iam_policy.py` defines. `launch_config.py` describes the instances. Each instance sets itself up
with `start-node.sh`, and then runs the code in `on_node/`. The client reaches the head through `head_login.py`.
"""
