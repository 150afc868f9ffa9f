"""The cache of guest systems, images, layers and snapshots that the processes of one node share.

Start reading at `cache_store.py`, whose `obtain` returns an entry and builds it if it is missing. `entries.py` holds
the paths and locks, `eviction.py` keeps the cache within its size limit, and `bucket_cache.py` shares entries between
the nodes of a cluster.
"""
