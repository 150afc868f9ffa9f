from vmsweep.cli.main import main

main()
