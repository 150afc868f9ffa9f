"""Turn container images into read-only disks, one for each layer.

Start reading at `pinning.py`, which fixes an image's name to a digest and prepares its disks. `layers.py` converts a
layer by running the script `layer_to_disk.py` in the jail. The text of that script is part of the cache key of every
disk, so any edit to it rebuilds them all.

`bundled.py` builds vmsweep's own default image, and `pull_needs.py` counts the pulls that a sweep will need.
"""
