"""The program that acts for vmsweep on another machine.

It is sent anew at each connection, so both ends are always of one version, and it needs only Python's own library.
"""
