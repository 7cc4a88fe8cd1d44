"""The entry point of the `ortcache` command.

`run` and `status` are handled before typer is imported, since they must start quickly.
An expected failure of any command is printed here, as one line and a hint.
"""

import os
import sys

_DOCTOR = "run `ortcache doctor`"
_RUN_FLAGS = ("--summary", "--wait", "--require-hit", "--python-only")


def _parse_run(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the flags and the command of a `run`. Any other use, or wrong use, has no command."""
    if words[:1] != ["run"]:
        return [], []
    flags, rest = [], words[1:]
    while rest and rest[0] in _RUN_FLAGS:
        flags.append(rest.pop(0))
    if rest[:1] == ["--"]:
        return flags, rest[1:]
    return flags, [] if rest and rest[0].startswith("-") else rest


def _dispatch(words: list[str]) -> None:
    flags, command = _parse_run(words)
    # People and scripts poll `status`, and typer takes several times as long to start as that.
    if words[:1] == ["status"] and set(words[1:]) <= {"--all", "--json"}:
        from ortcache.cli import screen

        screen.show(everything="--all" in words, as_json="--json" in words)
    elif command:
        from ortcache.cli import supervision

        supervision.run(command, **{flag[2:].replace("-", "_"): True for flag in flags})
    else:
        from ortcache.cli import app

        app.refuse_near_miss(words)
        app.app(words, prog_name="ortcache")


def main() -> None:
    words = sys.argv[1:]
    # Every app waits for this, so it comes before any import.
    flags, command = _parse_run(words)
    if command and not flags and os.getpid() != 1:
        from ortcache.cli import handover

        handover.become(command, handover.environment())

    from ortcache import host
    from ortcache._common.protocol import OrtcacheError
    from ortcache.cli.output import complain

    host.allow_long_paths()
    # Replace a closed stream. The command of `run` does not inherit the replacement.
    for name in ("stdout", "stderr"):
        setattr(sys, name, getattr(sys, name) or open(os.devnull, "w"))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _dispatch(words)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(1)
    except (OrtcacheError, OSError) as error:
        if not _can_write_output():
            os._exit(1)
        complain(*_explained(error))
        sys.exit(1)


def _can_write_output() -> bool:
    """On Windows, a pipe that its reader has closed gives EINVAL and not BrokenPipeError."""
    from errno import EINVAL

    try:
        sys.stdout.flush()
    except OSError as error:
        return error.errno != EINVAL
    return True


def _explained(error: Exception) -> tuple[str, str | None]:
    """The message and the hint. An unusable cache folder is named as the cause of other errors."""
    text, hint = str(error), getattr(error, "hint", _DOCTOR)
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    if hint == _DOCTOR:
        from ortcache._common import paths

        if unusable := paths.unusable(paths.cache_dir()):
            return unusable, paths.NO_STORE_HINT
    return text, hint
