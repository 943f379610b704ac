from emtn.cli.main import main

main()
