from hostler_cli.main import main

main()
