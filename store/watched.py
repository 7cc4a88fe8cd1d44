"""The folders given to `ortcache watch`, each with the ways to build what it holds."""

import json
from pathlib import Path
from typing import Any

import msgspec

from ortcache.protocol import OrtcacheError
from ortcache.store.layout import write_atomically

Watched = dict[str, list[dict[str, Any]]]


def read(file: Path) -> Watched:
    try:
        return msgspec.convert(json.loads(file.read_bytes()), Watched)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.ValidationError) as error:
        message = f"the list of watched folders, {file}, cannot be read: {error}"
        raise OrtcacheError(message, "mend or delete it") from error


def write(file: Path, watched: Watched) -> None:
    write_atomically(file, json.dumps(watched, indent=1).encode())
