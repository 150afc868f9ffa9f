# This suite tests count.py with two commands and one task for an agent. Run it from the repository's root:
# vmsweep run suite -T path=examples/suite/suite.yaml --model scripted/honest \
#     -M solutions=examples/suite/solutions.json
defaults:
  files: [count.py]
  timeout: 60

cases:
  - id: counts-words
    command: echo 'one two two' | python3 count.py
    checks:
      stdout:
        equals: |
          2 two
          1 one

  - id: refuses-a-missing-file
    command: python3 count.py nowhere.txt
    checks:
      exit_code: 2
      stderr: {contains: nowhere.txt, lacks: Traceback}

  - id: agent-finds-the-commonest-word
    setup: echo 'b a b c' > words.txt
    prompt: Use count.py to find the commonest word of words.txt, and write that word alone to answer.txt.
    checks:
      files:
        answer.txt: {equals: b}
