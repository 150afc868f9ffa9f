"""SWE-bench, plain and impossible."""
