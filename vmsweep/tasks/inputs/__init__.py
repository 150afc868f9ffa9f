"""Read and check what a user gives to a task.

`datasets.py` reads a benchmark's rows from files or from the Hugging Face hub. `parameters.py` checks the values that
are passed with `-T`. Both report a mistake as an `InputError` that names its cause.
"""
