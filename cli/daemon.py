"""`ortcache daemon ...`"""

import json
import os
import time
from typing import Annotated

import typer

from ortcache import host
from ortcache._resolvers import connection
from ortcache.cli import control
from ortcache.cli.output import say

app = typer.Typer(help="Start, stop or install the daemon.", no_args_is_help=True)

FOLLOW_SECONDS = 0.3


@app.command()
def start() -> None:
    """Start the daemon, and return once it answers."""
    # From a native app that found no daemon, and did not wait for one.
    missed = os.environ.pop("ORTCACHE_MISSED", None)
    pid = control.start()
    if missed:
        connection.call("missed", json.loads(missed))
    say(f"the daemon is running as process {pid}")


@app.command()
def stop() -> None:
    """Stop the daemon. The next lookup starts it again."""
    pid = control.stop()
    say(f"stopped process {pid}" if pid else "the daemon is not running")


@app.command()
def restart() -> None:
    """Stop the daemon, and start it with this shell's variables."""
    control.stop()
    start()


@app.command()
def run(detach: Annotated[bool, typer.Option("--detach", hidden=True)] = False) -> None:
    """Run the daemon in the foreground, with its log on standard error."""
    control.become_daemon(detach)


@app.command()
def logs(
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, metavar="N", help="How many lines.")
    ] = 50,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines.")
    ] = False,
) -> None:
    """Print the end of the daemon's log."""
    from ortcache.store.paths import StorePaths

    file, shown, first = StorePaths().log, 0, True
    if not follow and not file.exists():
        say(f"there is no log yet at {file}")
    while first or follow:
        size = os.path.getsize(file) if file.exists() else 0
        if size != shown:
            data = b""
            if size:
                with open(file, "rb", opener=host.open_file) as log:
                    data = log.read()
            new = data[shown if size > shown else 0 :].splitlines()
            for text in new[max(0, len(new) - lines) if first else 0 :]:
                say(text.decode(errors="backslashreplace"))
            shown = len(data)
        first = False
        time.sleep(FOLLOW_SECONDS if follow else 0)


@app.command()
def install(
    enable: Annotated[bool, typer.Option(help="Also enable and start the service.")] = True,
) -> None:
    """Keep the daemon running, as a systemd user unit, a launchd agent or from log-on."""
    from ortcache.cli import installation

    installation.install(enable)


@app.command()
def uninstall() -> None:
    """Stop and remove the service. The cache stays."""
    from ortcache.cli import installation

    installation.uninstall()
