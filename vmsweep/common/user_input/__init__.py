"""Read the YAML and JSON that users type, and explain their mistakes with a file and a line.

Start with `yaml_files.py`, which reads a file. It parses YAML with `yaml_syntax.py`, and `size_guard.py` refuses input
that expands to a huge size. `scalars.py` decides whether a value such as `3.10` is a number or text, and
`validation_errors.py` rewords pydantic's errors.
"""
