from transom_server.cli.main import main

main()
