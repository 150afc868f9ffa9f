"""The Ray actor, the Inspect sandbox provider and the VM."""
