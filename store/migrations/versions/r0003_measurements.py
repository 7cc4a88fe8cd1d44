"""What each artifact gains over its source. One that has no row is measured if it is in doubt."""

from alembic import op
from sqlalchemy import JSON, Column, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "measurements",
        Column("key", Text, primary_key=True),
        Column("verdict", Text),
        *(Column(name, JSON) for name in ("plain", "source", "artifact")),
    )
