"""What a worker keeps for each job while the job runs.

Inspect calls the sandbox provider and the model's API with no argument that names the job. So the worker puts a
`JobContext` into a context variable when the job's sample starts, and that code finds it there. Start at
`job_context.py`. The other files are the parts that a context holds.
"""
