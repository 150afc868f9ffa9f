"""Describe a sandbox: what its VM is to run, and what happened in it.

Start at `stack.py`, which has the services, images and size of one VM. `image_source.py` and `pull_limits.py` concern
the registries that the images come from. `sample_record.py` and `network.py` have what is recorded on each sample.
"""
