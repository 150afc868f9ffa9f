"""The grading code that the built-in tasks share.

An episode's submissions are taken and tested through `submissions`, and `scorers` gives the scores that are known when
the episode ends. The driver then asks a `fresh_vm_grader` for grade jobs, which run the untouched tests in fresh VMs,
and `verdicts` turns all the evidence into an outcome. Start reading at `verdicts`.

`python_tests` and `added_assertions` decide whether an edit to a test file is tampering. `known_bad` lists the dataset
rows that are left out by default. `forgery` checks the results of tasks that are verified in the agent's own sandbox.
"""
