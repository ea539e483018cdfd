from kernelhone.cli import main

main()
