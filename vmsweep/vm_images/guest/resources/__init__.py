"""Keep down what the guest costs its host, and notice when its containers run into a limit.

`limits.py` watches the limits. `page_cache.py` frees memory in an idle guest, and `daemons.py` keeps Docker quiet.
`rehearsal.py` makes a new clone's first command cheap.
"""
