"""What crosses a boundary: jobs, evidence, events and errors."""
