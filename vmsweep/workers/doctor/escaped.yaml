# A privileged container in the guest's PID namespace is as good as an escape from an ordinary one.
services:
  default:
    image: vmsweep/python
    privileged: true
    pid: host
    network_mode: none
