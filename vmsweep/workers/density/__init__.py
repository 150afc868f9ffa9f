"""Let many VMs share a node, so that none of them can change another's result.

The driver admits jobs by what the node really uses (`driver/dispatch/admission.py`), and so gives out more processors,
memory and disk than the node has. This folder handles the moments when too many VMs want theirs at once.

Start with `governor.py`, which watches one process's VMs and carries out the decisions of two pure modules:

- `cpu_turns.py` decides which busy VMs run now, and which are paused meanwhile.
- `shortage.py` decides which VM is moved away when memory or disk is about to run out.

`seat.py` holds the governor's view of one VM, `gauges.py` measures the node, and `cgroups.py` gives each QEMU a cgroup.
`episode_clocks.py` keeps the time for which a VM is paused out of its episode's limits. `snapshot_memory.py` shares
a snapshot's memory among its clones, and `qemu_preload/` lets a guest's free memory go back to the host.
"""
