import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from ortcache._common.protocol import OrtcacheError
from ortcache.store import schema, writer
from ortcache.store.index import Index
from ortcache.store.records import REVISION, TABLES, Model
from tests.support.graphs import plain, seeded
from tests.support.harness import cli, cli_json

FIXTURES = sorted(Path(__file__).with_name("fixture").glob("*/"))


def test_the_migrations_give_the_schema_and_the_schema_fits_the_records(tmp_path):
    writer.Writer(tmp_path / "index").migrate()
    engine = create_engine(f"sqlite:///{tmp_path}/index")
    with engine.connect() as db:
        context = MigrationContext.configure(db)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, schema.metadata) == []
        assert db.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    engine.dispose()
    for name, record in TABLES.items():
        assert tuple(schema.metadata.tables[name].columns.keys()) == record.__struct_fields__


def test_odd_values_survive_and_history_is_bounded(tmp_path):
    path = "/\udcff.onnx"
    model = Model(path, ((path, (2**64 - 1,) * 5), (path + "d", None)), True, problem=path)
    index = Index(tmp_path / "index")
    index.models.put(model)
    for number in range(50):
        index.record(path, "built", f"{path} {number}")
    index.flush()
    again = Index(tmp_path / "index")
    again.open()
    assert list(again.models) == [model]
    assert [event.text for event in again.history(path)] == [f"{path} {n}" for n in range(30, 50)]
    again.models.drop(path)
    again.flush()
    assert not again.history(path)


def test_an_older_index_is_migrated_and_a_newer_one_left_alone(tmp_path):
    file = tmp_path / "index"
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute("CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)")
        Index(file).open()
        assert db.execute("SELECT count(*) FROM models").fetchone() == (0,)
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(OrtcacheError, match="newer release"):
        Index(file).open()
    assert file.exists()


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda folder: folder.name)
def test_the_store_of_each_release_opens_whole(cache, fixture):
    """Written by scripts/write-fixture.py. Never change one; add one when a format changes."""
    shutil.copytree(fixture / "cache", cache.root)
    shutil.copy(fixture / "config.toml", cache.config)
    expected = json.loads((fixture / "status.json").read_text())
    stopped = cli_json("status")
    for part in ("models", "counters", "store"):
        assert stopped[part] == expected[part]
    assert "built" in cli("explain", expected["models"][0]["path"]).stdout

    assert cli_json("verify") == {
        "checked": 1,
        "damaged": [],
        "missing": 0,
        "adopted": 0,
        "strays": 0,
    }
    running = cache.status()
    assert [(w["path"], w["recipes"]) for w in running["watched"]] == [
        (w["path"], w["recipes"]) for w in expected["watched"]
    ]
    assert running["counters"] == expected["counters"]
    assert cli_json("ls")["pinned"] == (fixture / "cache/pins-v1.json").exists()
    assert plain(next(cache.root.rglob("*.onnx")))[:3] == plain(seeded(0))[:3]
    cache.stop()
    (cache.root / "index.sqlite3").unlink()
    assert cli_json("verify")["checked"] == 1


def test_there_is_a_fixture():
    assert FIXTURES
