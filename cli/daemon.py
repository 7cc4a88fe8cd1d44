"""The subcommands of `ortcache daemon`, which start, stop and install it, and show its log."""

import json
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from ortcache import host
from ortcache._resolvers import connection
from ortcache.cli import control
from ortcache.cli.output import say, say_whole

app = typer.Typer(help="Start, stop or install the daemon.", no_args_is_help=True)

# The interval at which `logs --follow` checks the log for new lines.
FOLLOW_SECONDS = 0.3


@app.command()
def start() -> None:
    """Start the daemon, and return once it answers."""
    # A native app that finds no daemon runs this command, and passes its miss on in this variable.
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
    control.become_daemon(detach=detach)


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

    file = StorePaths().log
    if not follow and not file.exists():
        say(f"there is no log yet at {file}")
    shown_bytes = _print_log(file, start=0, max_lines=lines)
    while follow:
        time.sleep(FOLLOW_SECONDS)
        shown_bytes = _print_log(file, start=shown_bytes)


def _print_log(file: Path, *, start: int, max_lines: int | None = None) -> int:
    """Print the last lines after the offset ``start``, and return the offset of the log's end."""
    size = os.path.getsize(file) if file.exists() else 0
    if size in (0, start):
        return size
    if size < start:  # the log was rotated
        start = 0
    with open(file, "rb", opener=host.open_file) as log:
        data = log.read()
    lines = data[start:].splitlines()
    if max_lines is not None:
        lines = lines[max(0, len(lines) - max_lines) :]
    for text in lines:
        say_whole(text.decode(errors="backslashreplace"))
    return len(data)


@app.command()
def install(
    enable: Annotated[bool, typer.Option(help="Also enable and start the service.")] = True,
) -> None:
    """Keep the daemon running, as a systemd user unit, a launchd agent or from log-on."""
    from ortcache.cli import installation

    installation.install(enable=enable)


@app.command()
def uninstall() -> None:
    """Stop and remove the service. The cache stays."""
    from ortcache.cli import installation

    installation.uninstall()
