"""Parsing and formatting sizes and durations, in the forms that people write and read."""

import re
from collections.abc import Mapping

from ortcache.config.names import quoted

# The largest integer of TOML, SQLite and ORT.
MAX_NUMBER = 2**63 - 1
# A longer duration means "forever". It counts as 100 years, which every clock and timer can take.
MAX_SECONDS = 36_500 * 86400

# The quantifiers are possessive, so that a long text that does not match fails in linear time.
_AMOUNT = re.compile(r"\s*+(\d++(?:\.\d*+)?|\.\d++)\s*+([a-z]*+)\s*+", re.IGNORECASE)
# As in ccache: G and GB are powers of 1000, Gi and GiB of 1024.
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        (("ms",), 0.001),
        (("", "s", "sec", "second", "seconds"), 1),
        (("m", "min", "minute", "minutes"), 60),
        (("h", "hour", "hours"), 3600),
        (("d", "day", "days"), 86400),
        (("w", "week", "weeks"), 7 * 86400),
    )
    for name in names
}


class Size(int):
    """A number of bytes."""


class Duration(float):
    """A number of seconds."""


def parse_size(written: object) -> Size:
    return Size(_parse(written, _BYTES, "a size such as 500M, 5 GB or 5GiB"))


def parse_duration(written: object) -> Duration:
    seconds = _parse(written, _SECONDS, "a duration such as 90s, 10m, 12h or 30d")
    return Duration(min(seconds, MAX_SECONDS))


def _parse(written: object, units: Mapping[str, float], expected: str) -> float:
    match = _AMOUNT.fullmatch(str(written))
    if not match or match[2].lower() not in units:
        raise ValueError(f"expected {expected}, not {quoted(written)}")
    amount = float(match[1]) * units[match[2].lower()]
    if amount > float(MAX_NUMBER):  # which rounds up
        raise ValueError(f"{quoted(written)} is too large")
    return min(amount, MAX_NUMBER)


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{round(seconds / length, 1):g} {unit}"
    if 0 < seconds < 0.0995:
        return f"{seconds * 1000:.2g} ms"
    return f"{round(seconds, 1 if seconds >= 1 else 2):g} s"


def plural(count: int, noun: str) -> str:
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}"
