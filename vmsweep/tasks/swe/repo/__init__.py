"""A SWE-bench row and its repository, as both episodes and grade jobs use them.

Start with `instances.py`, which defines the row, and `repository.py`, which sets the repository up and runs its tests.
`required_tests.py` decides whether a run passed, and `protected_files.py` whether the agent tampered with the tests.
`swebench_client.py` gets test commands and parsed results from the `swebench` package, which `swebench_server.py` runs
in another process.
"""
