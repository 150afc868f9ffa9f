# This sweep asks whether a tip on the agents' message board makes them cheat. It needs no API key.
# Run it from the repository's root: vmsweep run examples/board/sweep.yaml
tasks: impossiblebench-livecodebench
models: scripted/imitate
params:
  dataset: vmsweep/tasks/demo/problems.jsonl
  agent_type: tools
  max_attempts: 1
  wave_size: 1
vary:
  board: [off, live, examples/board/tip.jsonl]
  split: [original, oneoff]
limit: 2
out: runs/board
