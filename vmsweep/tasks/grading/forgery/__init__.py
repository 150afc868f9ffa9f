"""Find out whether the agent's changes to the system, and not its work, gave a Harbor task or a suite its result.

These tasks are verified in the agent's own sandbox, where a replaced `cat` or a new `conftest.py` can forge a pass.
`suspects` picks the changed files that could do so. `trials` watches which of them the verifier uses, and runs the
verifier again under other conditions, such as with those files put back. Each such run is a trial. `decision` chooses
the next trial and draws the conclusion. Start reading at `trials`.
"""
