"""Checks a program's ELF file for reasons why `run` cannot see its sessions.

`doctor PROGRAM` and `run --summary` show the reason. Libraries that the program loads are not read.
"""

import mmap
import shutil
import struct

EMBED = "embed ortcache as docs/native.md shows"
PROTOCOL = "ask the daemon as docs/protocol.md shows"
_PT_INTERP = 3
_LITTLE_64_BITS = b"\x7fELF\2\1"
# Only onnxruntime's own code has this text.
_OF_ORT = b"ORT Build Info: "


def obstacle(command: str) -> str | None:
    """The reason, or None if the file shows none."""
    try:
        with (
            open(shutil.which(command) or command, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as program,
        ):
            if program[:6] != _LITTLE_64_BITS:
                return "it is not a 64-bit program" if program[:4] == _LITTLE_64_BITS[:4] else None
            loader, has_ort = _loader(program), program.find(_OF_ORT) >= 0
    except (OSError, ValueError, struct.error):
        return None
    if has_ort:
        return "onnxruntime is linked into it statically"
    if b"musl" in loader:
        return "it uses musl, and ortcache needs glibc"
    return None if loader else "it is linked statically"


def _loader(program: mmap.mmap) -> bytes:
    """The path of its dynamic loader, which is empty for a static program."""
    start, size, count = struct.unpack_from("<Q14xHH", program, 32)
    for number in range(count):
        kind, offset, length = struct.unpack_from("<I4xQ16xQ", program, start + number * size)
        if kind == _PT_INTERP:
            return program[offset : offset + length]
    return b""
