"""`ortcache run`."""

import contextlib
import os
import signal
import sys
from typing import Annotated

import typer

from ortcache import connection, guest, launch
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
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # Becoming the command leaves its exit code and its signals to itself.
        os.execvpe(command[0], command, env)
    except OSError as error:
        complain(f"{command[0]} cannot be run: {error.strerror}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
