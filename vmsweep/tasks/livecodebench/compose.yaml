services:
  default:
    image: vmsweep/python
    command: tail -f /dev/null
    init: true
    network_mode: none
