# An answer that needs more than this has failed. Without these limits, it would count as an error of vmsweep's.
x-vmsweep: {memory: 1536m, cpus: 1, disk: 16g, processes: 4096}
services:
  default:
    image: vmsweep/python
    command: tail -f /dev/null
    init: true
    network_mode: none
