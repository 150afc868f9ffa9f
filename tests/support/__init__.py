"""Helpers, stand-ins and fixed data that the tests and the benchmarks share. Start reading with `common`.

- `common` runs the `vmsweep` command, reads a sweep's folder, opens sandboxes and serves HTTP on loopback.
- `paths` locates the repository and this folder.
- `planning` plans a sweep into a folder without starting Ray.
- `made_sweeps` fabricates a finished sweep, for tests of scoring and reports, and `browser` opens a report's page.
- `made_images` builds small container images and runs a registry for them.
- `tiny_repo` is a small repository with a bug, with SWE rows and an image to match.
- `tasks/` holds the Inspect tasks, scorers and Harbor tasks that the tests run.
- `machines/` stands in for machines: Ray nodes, SSH hosts, a Docker Engine and a sandbox with no VM.
- `services/` stands in for outside services: AWS, image registries and a model.
- `stored/` holds sweep folders that earlier releases wrote. Never change one of them.
"""
