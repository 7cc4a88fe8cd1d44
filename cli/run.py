"""`ortcache run`."""

import contextlib
import os
import sys
from typing import Annotated

import typer

from ortcache import connection, guest, host, launch
from ortcache.cli.output import complain
from ortcache.protocol import HELLO, VERSION, OrtcacheError, release


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The app and its arguments.")
    ],
) -> None:
    """Run an unmodified Python app, and all that it starts, through the cache.

    Example: ortcache run -- python app.py
    """
    env = dict(os.environ)
    if not guest.is_disabled():
        search = os.pathsep.join(filter(None, (launch.BOOTSTRAP, env.get("PYTHONPATH"))))
        env |= {"PYTHONPATH": search, launch.DAEMON_PYTHON: sys.executable}
        # The app may have an older client of its own, which would go on with an older daemon.
        with contextlib.suppress(OrtcacheError, OSError):
            if release(connection.call("hello", HELLO, start=False)["version"]) < release(VERSION):
                connection.call("hello", HELLO)
    try:
        # Becoming the command leaves its exit code and its signals to itself.
        host.become(command, env)
    except OSError as error:
        complain(f"{command[0]} cannot be run: {error.strerror}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
