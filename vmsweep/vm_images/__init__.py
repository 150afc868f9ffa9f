"""The guest system and its agent, container images as disks, and the cache."""
