"""The entry point, where an expected failure becomes one line and a hint."""

import os
import sys

from ortcache.cli.output import complain
from ortcache.protocol import OrtcacheError


def _dispatch(words: list[str]) -> None:
    # People and scripts poll `status`, and typer takes several times as long to start as that.
    if words[:1] == ["status"] and set(words[1:]) <= {"--all", "--json"}:
        from ortcache.cli import screen

        screen.show("--all" in words, "--json" in words)
    else:
        from ortcache.cli.app import app

        app(words, prog_name="ortcache")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _dispatch(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except OrtcacheError as error:
        complain(str(error), error.hint)
        sys.exit(1)
    except BrokenPipeError:
        os._exit(1)
    except OSError as error:
        complain(
            f"{error.filename}: {error.strerror}" if error.filename else str(error),
            "run `ortcache doctor`",
        )
        sys.exit(1)
