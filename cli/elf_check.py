"""Reads ELF files: why `run` cannot see a program's sessions, and whether a file is onnxruntime.

`doctor PROGRAM` and `run --summary` show the reason. Libraries that a program loads are not read.
"""

import mmap
import shutil
import struct

EMBED = "embed ortcache as docs/guides/native-apps.md shows"
PROTOCOL = "ask the daemon as docs/reference/protocol.md shows"
_PT_INTERP = 3
_LITTLE_64_BITS = b"\x7fELF\2\1"
# Only onnxruntime's own code has this text.
_OF_ORT = b"ORT Build Info: "
# A program that is linked with -pg calls this, and defines the hook that our library relies on.
_OF_GPROF = b"\0__monstartup\0"


def obstacle(command: str) -> str | None:
    """Return why `run` cannot see this program's sessions, or None if its file shows no reason."""
    try:
        with _mapped(shutil.which(command) or command) as program:
            if program[:6] != _LITTLE_64_BITS:
                return "it is not a 64-bit program" if program[:4] == _LITTLE_64_BITS[:4] else None
            loader, has_ort = _loader(program), program.find(_OF_ORT) >= 0
            is_profiled = program.find(_OF_GPROF) >= 0
    except (OSError, ValueError, struct.error):
        return None
    if has_ort:
        return "onnxruntime is linked into it statically"
    if b"musl" in loader:
        return "it uses musl, and ortcache needs glibc"
    if not loader:
        return "it is linked statically"
    return "it is linked with -pg, for gprof" if is_profiled else None


def is_onnxruntime(path: str) -> bool:
    """Whether the file is a shared library with onnxruntime's entry point, whatever its name."""
    try:
        with _mapped(path) as file:
            is_library = file[:6] == _LITTLE_64_BITS and not _loader(file)
            return is_library and file.find(b"OrtGetApiBase\0") >= 0
    except (OSError, ValueError, struct.error):
        return False


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _loader(program: mmap.mmap) -> bytes:
    """The path of its dynamic loader, which is empty for a static program."""
    start, size, count = struct.unpack_from("<Q14xHH", program, 32)
    for number in range(count):
        kind, offset, length = struct.unpack_from("<I4xQ16xQ", program, start + number * size)
        if kind == _PT_INTERP:
            return program[offset : offset + length]
    return b""
