"""The Inspect sandbox provider `vm`."""
