"""One jailed QEMU: its command line, monitor, channel and snapshots."""
