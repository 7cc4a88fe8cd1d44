"""The file of pinned models, whose artifacts gc spares.

It lists each model's keys too, so that a pin still protects them after the index was lost.
"""

import json

import msgspec

from ortcache.store.paths import StorePaths, write_atomically


def read(store: StorePaths) -> dict[str, list[str]]:
    """Raises ValueError if the list is damaged."""
    try:
        return msgspec.convert(json.loads(store.pins.read_bytes()), dict[str, list[str]])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, RecursionError, ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{store.pins} is damaged; run `ortcache pin` again") from error


def write(store: StorePaths, pins: dict[str, list[str]]) -> None:
    write_atomically(store.pins, json.dumps(pins, indent=1, sort_keys=True).encode())
