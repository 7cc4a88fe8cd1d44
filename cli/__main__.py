from ortcache.cli.main import main

main()
