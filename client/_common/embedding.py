"""What the client must respect because it runs inside an app: its exceptions and descriptors.

The client turns its own errors into reasons, but must not swallow one that the app raised at
itself. And the app may close any descriptor, and then get the same number for a file of its own.
"""

from __future__ import annotations

import os
import sys

from ortcache import _host
from ortcache._common import environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# With fewer descriptors than this above one of ours, we keep none.
SPARE_DESCRIPTORS = 64


def reraise_app_exception(error: BaseException) -> None:
    """Raise what the app raised at itself while we ran, such as a signal handler's deadline.

    What comes out of code that we called is ours to deal with, whoever has patched that code.
    Every handler that goes on after an error calls this, so this is where such errors are logged.
    """
    trace, frames = error.__traceback__, []
    while trace:
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    if any(map(_is_signal_handler, frames[1:], frames)):
        raise error
    # Another thread's exception for this one appears in our own code, which could not raise it.
    packages = (type(error).__module__, frames[-1].f_globals.get("__name__") if frames else None)
    of_error, of_frame = (str(name).partition(".")[0] for name in packages)
    if of_frame == "ortcache" and of_error not in (
        "ortcache",
        "onnxruntime",
        *sys.stdlib_module_names,
    ):
        raise error
    if log := environment.log():
        log.ignored(error)


def _is_signal_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that drops it is still installed."""
    code = frame.f_code
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]:
        value = frame.f_locals.get(name)
        if any(one is interrupted for one in (value if type(value) is tuple else (value,))):
            return True
    signal: Any = sys.modules["_signal"]
    for number in range(1, signal.NSIG):
        handler = signal.getsignal(number)
        for function in (getattr(handler, "func", handler), type(handler).__call__):
            if getattr(function, "__code__", None) is code:
                return True
    return False


class Descriptor:
    """A descriptor that stays open between calls, and is checked before each use."""

    def __init__(self, fd: int) -> None:
        self.fd = _host.above_standard_streams(fd)
        self._opened = os.fstat(self.fd)

    def is_ours(self) -> bool:
        """Whether its number still stands for the file that we opened."""
        try:
            return self.fd >= 0 and os.path.samestat(os.fstat(self.fd), self._opened)
        except OSError:
            return False

    def is_at(self, path: str) -> bool:
        """Whether this path still leads to the file."""
        return os.path.exists(path) and os.path.samestat(os.stat(path), self._opened)

    def is_spare(self) -> bool:
        """Whether the app can afford that we keep it."""
        return self.fd + SPARE_DESCRIPTORS < _host.descriptor_limit()

    def close(self) -> None:
        if self.is_ours():
            os.close(self.fd)
        self.fd = -1
