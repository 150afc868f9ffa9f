"""Clusters of hosts that the user can log in to."""
