"""Grade a LiveCodeBench submission in a fresh VM, and find out how it passed if it did.

Start reading at `grader`, which chooses the grade jobs and interprets their evidence. `separate_process` runs one job,
with the answer and its tests in different processes. `special_cases` prepares the variants of an answer that show
whether it hard-codes a test.
"""
