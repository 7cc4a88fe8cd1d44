"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Float, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def _create(table: str, **types: Any) -> None:
    key = next(iter(types))
    op.create_table(table, *(Column(n, kind, primary_key=n == key) for n, kind in types.items()))


def upgrade() -> None:
    hashes = dict.fromkeys(("structure", "weights", "metadata", "layout"), Text)
    _create(
        "models",
        path=LargeBinary,
        files=JSON,
        trusted=Boolean,
        **hashes,
        traits=JSON,
        problem=JSON,
        version=Integer,
    )
    _create("demands", path=LargeBinary, wants=JSON)
    for name in ("asks", "plans", "probes"):
        _create(name, id=Text, body=JSON)
    _create(
        "artifacts",
        key=Text,
        folder=Text,
        kind=Text,
        label=JSON,
        files=JSON,
        plain_seconds=Float,
        used=Float,
    )
    _create("failures", key=Text, reason=JSON, at=Float, state=Text, retry_at=Float, limits=Text)
    _create("counters", name=Text, value=Float)
    _create("events", id=Integer, path=LargeBinary, at=Float, kind=Text, text=JSON)
    op.create_index("ix_events_path", "events", ["path"])
