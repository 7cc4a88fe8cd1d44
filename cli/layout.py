"""Wraps lines of output between words, and shortens long paths, to fit the terminal's width."""

from __future__ import annotations

import re

from ortcache._common.protocol import printable

# A piece of a line: plain text, or text with a style, which is a colour, "bold" or "dim".
Part = str | tuple[str, str]
Row = list[Part]

# The leading columns may take this share of the width. Any further ones are wrapped as text.
_MAX_INDENT_SHARE = 0.6
_LEAST_ROOM = 10


class Name(str):
    """A path that is cut at its start if it is too long. Commands accept the rest as its name."""


def fitted(row: Row, width: int | None, max_lines: int | None = None) -> list[Row]:
    """Break a row into several. Its leading columns, which end with a space, give the indent."""
    parts = [(part, "") if isinstance(part, str) else part for part in row]
    parts = [(text, style) for text, style in parts if text]
    if width is None or sum(len(printable(text)) for text, _ in parts) <= width:
        return [row]
    first: Row = []
    indent = 0
    while (
        parts[1:]
        and parts[0][0].endswith(" ")
        and indent + len(parts[0][0]) <= width * _MAX_INDENT_SHARE
    ):
        indent += len(parts[0][0])
        first.append(parts.pop(0))
    room, has_name = max(width - indent, _LEAST_ROOM), isinstance(parts[0][0], Name)
    if has_name:
        first.append(_end_of(printable(parts.pop(0)[0]), room))
    text, style = (
        printable("".join(text for text, _ in parts).strip()),
        parts[0][1] if parts else "",
    )
    lines = _wrapped(text, room)
    if max_lines and len(lines) > max_lines:
        # Keep the end of a long reason, since that is where ORT states the cause.
        lines[max_lines - 1 :] = [_end_of(text, room)]
    if lines and not has_name:
        first.append((lines.pop(0), style))
    below: list[Row] = [[" " * indent, (line, style)] for line in lines]
    return [first, *below]


def _end_of(text: str, room: int) -> str:
    """Cut off the start, at a separator or a space if there is one."""
    if len(text) <= room:
        return text
    end = text[1 - room :]
    return "…" + (found[0] if (found := re.search(r"[/\\ ].+", end)) else end)


def _wrapped(text: str, room: int) -> list[str]:
    """Break at spaces. A word that no line can hold is broken after a separator, if it has one."""
    lines = [""]
    for word in re.findall(r" *[^ ]+", text):
        pieces = [word]
        if len(word.lstrip()) > room:
            pieces = re.findall(rf" *[^/\\=,]{{0,{room - 1}}}.", word)
        for piece in pieces:
            if len(lines[-1] + piece) <= room:
                lines[-1] += piece
            else:
                lines.append(piece.lstrip())
    return list(filter(None, lines))
