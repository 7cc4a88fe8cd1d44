"""Runs the command as `python -m ortcache.cli`."""

from ortcache.cli.main import main

main()
