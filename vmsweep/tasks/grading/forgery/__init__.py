"""Find out whether the agent's changes to the system, and not its work, gave a Harbor task or a suite its result."""
