"""`ortcache run`."""

import os
import signal
import sys
from typing import Annotated

import typer

from ortcache import launch
from ortcache.cli.output import complain


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The app and its arguments.")
    ],
) -> None:
    """Run an unmodified Python app, and all that it starts, through the cache.

    Example: ortcache run -- python app.py
    """
    search = os.pathsep.join(filter(None, (launch.BOOTSTRAP, os.environ.get("PYTHONPATH"))))
    env = {**os.environ, "PYTHONPATH": search, launch.DAEMON_PYTHON: sys.executable}
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # Becoming the command leaves its exit code and its signals to itself.
        os.execvpe(command[0], command, env)
    except OSError as error:
        complain(f"{command[0]} cannot be run: {error.strerror}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
