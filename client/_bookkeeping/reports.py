"""What the client tells people: the lines behind `ortcache run --summary`, and a few warnings."""

from __future__ import annotations

import os
import sys

from ortcache import _host
from ortcache._common import paths
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import encode_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ortcache._common.messages import SummaryLine

_warned: set[str] = set()


def summary_files() -> list[str]:
    """One for each `ortcache run` above this process that will print a summary."""
    named = os.environ.get(paths.REPORT)
    return [file for file in named.split(os.pathsep) if file] if named else []


def add_to_summary(files: list[str], line: SummaryLine) -> None:
    for file in files:
        try:
            append_line(file, line)
        except Exception as error:
            reraise_app_exception(error)


def append_line(file: str, value: object, *, create_up_to: int | None = None) -> None:
    """Append a line of JSON in one write, so that processes need no lock.

    With ``create_up_to``, the file is created if need be, and stops growing at that size.
    """
    fd = _host.open_file(file, os.O_WRONLY | os.O_APPEND | (os.O_CREAT if create_up_to else 0))
    try:
        if not create_up_to or os.fstat(fd).st_size < create_up_to:
            os.write(fd, encode_line(value))
    finally:
        os.close(fd)


def warn(message: str) -> None:
    """Warn at the app's own line. Where warnings are errors, print it, and let the app go on."""
    import warnings  # onnxruntime has imported it by now

    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ortcache."):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(message, stacklevel=level)
    except UserWarning:
        print(f"ortcache: {message}", file=sys.stderr)


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warn(message)


def warn_of_defect(defect: str) -> None:
    """Once for each store, or for each process if that cannot be written. `doctor` repeats it."""
    try:
        if paths.is_ours_to_write(root := paths.cache_dir()):
            _host.make_folder(f"{root}/{paths.WARNED}")
            os.mkdir(f"{root}/{paths.WARNED}/{paths.name_for(defect)}")
    except FileExistsError:
        return
    except Exception as error:
        reraise_app_exception(error)
    warn_once(f"ortcache can save this app no time: {defect}")


def announce_wait(path: str, being: str, provider: str) -> None:
    """Say on a terminal what a long wait is for."""
    what = f"{os.path.basename(path)!r} is {being} for {provider}"
    try:
        if sys.stderr.isatty():
            text = f"ortcache: waiting while {what}, so that later starts are quick"
            print(text, file=sys.stderr, flush=True)
    except Exception as error:
        reraise_app_exception(error)
