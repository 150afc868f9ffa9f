"""Run a sweep somewhere else, and keep its folder here."""
