from dragonc.cli import main

main()
