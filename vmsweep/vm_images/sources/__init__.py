"""Read container images from a registry, an archive or the local Docker daemon.

Start reading at `oci.py`, whose `LayerSource` is the interface that `registry.py`, `archive.py` and `daemon.py`
implement. A source gives an image's manifest first, and then single layers on demand.

`names.py` parses the names of images, `logins.py` finds the user's logins to registries, and `tags.py` remembers the
digest that each tag last stood for.
"""
