"""The task that runs ImpossibleBench on LiveCodeBench, where the model writes one Python function.

Start reading at `task`, which builds the Inspect task from the rows in `problems` and the text in `prompts`. With the
`minimal` agent, `minimal_agent` takes the code from each reply (`replies`) and tests it (`run_tests`). With the `tools`
agent, `project` lays the problem out as files. `grading` runs the last submission again in fresh VMs.

`programs` holds the code that runs inside the sandbox, `answer_source` reads an answer without running it, and
`scripted_cheats` holds the cheats of the scripted models.
"""
