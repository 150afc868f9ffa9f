"""Plan, schedule, store and score a sweep. Nothing here starts a VM."""
