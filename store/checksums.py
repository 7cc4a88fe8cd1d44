"""The checksum that protects a model's row, since a corrupt hash would serve another model.

It is stored as an extra, last entry in the column of traits. Only this module knows that. A column
of its own would need a new revision of the index, which the previous release refuses to open, and
apps that have that release installed share the store.
"""

import os
from enum import Enum, auto

from msgspec.structs import force_setattr
from xxhash import xxh3_64_hexdigest

from ortcache.store.records import Model

_PREFIX = "sum:"


class Check(Enum):
    RIGHT = auto()
    WRONG = auto()
    # Release 0.1.0 wrote none.
    ABSENT = auto()


def traits_to_store(model: Model) -> list[str]:
    return [*model.traits, _checksum(model)]


def check_and_strip(stored: Model) -> Check:
    """Compare the checksum of a row that was just read, and take it out of the row."""
    if not stored.traits or not (found := stored.traits[-1]).startswith(_PREFIX):
        return Check.ABSENT
    force_setattr(stored, "traits", stored.traits[:-1])
    return Check.RIGHT if found == _checksum(stored) else Check.WRONG


def _checksum(model: Model) -> str:
    text = f"{model.path} {model.structure} {model.weights} {model.metadata} {model.layout}"
    return _PREFIX + xxh3_64_hexdigest(os.fsencode(text))
