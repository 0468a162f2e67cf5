from infernel.cli import main

main()
