"""The index's tables. A change here needs a migration, and a test compares the two.

Paths are blobs since file names need not be UTF-8. Signatures sit in JSON since inodes can
overflow SQLite's integers, and so does any text that may quote a file name.
"""

from sqlalchemy import JSON, Boolean, Column, Float, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

Table(
    "models",
    metadata,
    Column("path", LargeBinary, primary_key=True),
    Column("files", JSON),
    Column("trusted", Boolean),
    Column("structure", Text),
    Column("weights", Text),
    Column("metadata", Text),
    Column("layout", Text),
    Column("traits", JSON),
    Column("problem", JSON),
    Column("version", Integer),
)
Table("demands", metadata, Column("path", LargeBinary, primary_key=True), Column("wants", JSON))
for _name in ("asks", "plans", "probes"):
    Table(_name, metadata, Column("id", Text, primary_key=True), Column("body", JSON))
Table(
    "artifacts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("folder", Text),
    Column("kind", Text),
    Column("label", JSON),
    Column("files", JSON),
    Column("plain_seconds", Float),
    Column("used", Float),
)
Table(
    "uses",
    metadata,
    Column("key", Text, primary_key=True),
    Column("path", LargeBinary),
    Column("source_size", Integer),
    Column("size", Integer),
    Column("plain", Float),
    Column("load", Float),
    Column("loads", Integer),
    Column("hits", Integer),
    Column("heat", Float),
    Column("tick", Integer),
    Column("orphaned", Float),
    Column("replaced", Boolean),
)
Table(
    "measurements",
    metadata,
    Column("key", Text, primary_key=True),
    Column("verdict", Text),
    Column("plain", JSON),
    Column("source", JSON),
    Column("artifact", JSON),
)
Table(
    "failures",
    metadata,
    Column("key", Text, primary_key=True),
    Column("reason", JSON),
    Column("at", Float),
    Column("state", Text),
    Column("retry_at", Float),
    Column("limits", Text),
)
Table("counters", metadata, Column("name", Text, primary_key=True), Column("value", Float))
events = Table(
    "events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("path", LargeBinary, index=True),
    Column("at", Float),
    Column("kind", Text),
    Column("text", JSON),
)
