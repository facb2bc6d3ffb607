from kindof.cli import main

main()
