"""Report on a sweep's message board.

Start at exposure.py, which works out which posts each episode was shown. board_tables.py presents the result, and
snapshot.py collects posts from which a later sweep's board can start.
"""
