"""Run one VM: a jailed QEMU process, and the host's connections to it.

Everything that a guest can reach on the host is in this folder, so the code treats the guest, and QEMU too, as hostile.
"The agent" here is vmsweep's own program inside the guest (`vm_images/guest`), not the model's agent.

Start with `qemu.py`, which lists the guest's devices. Then read `machine.py`, whose `Vm` runs that QEMU, and
`snapshots.py`, which makes a fresh `Vm` for each episode.

- `channel.py` carries requests to the agent, and `replies.py` validates the agent's replies.
- `monitor.py` talks to QEMU itself.
- `standby.py` keeps a snapshot's next clone ready.
- `task_disks.py` gives a VM a task's images and files, and `image_builder.py` builds a Dockerfile in a VM.
- `network_filter.py` is a guest's only way to the network.
- `accelerator.py` chooses between KVM and emulation.
"""
