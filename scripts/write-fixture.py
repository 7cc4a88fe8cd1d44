"""Adds a small store to tests/store/fixture, which every later release must open.

Run it from the checkout, as `python -m scripts.write-fixture`, when a stored format changes.
"""

import json
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import ortcache
from ortcache.store.records import REVISION
from tests.support.graphs import layers, save
from tests.support.harness import ROOT, Cache, cli, cli_json

# The index stores absolute paths, so every fixture is written in the same folder.
SCRATCH = Path("/tmp/ortcache-fixture")
SETTINGS = '[store]\nmax_size = "1G"\n\n[recipes.basic]\noptimization = "basic"\n'


def main() -> None:
    target = ROOT / "tests/store/fixture" / f"{ortcache.__version__}-{REVISION}"
    SCRATCH.mkdir()
    cache = Cache(root=SCRATCH / "cache", config=SCRATCH / "config.toml")
    os.environ.update(cache.env)
    try:
        cache.configure(SETTINGS)
        made = layers(0)
        for weight in made.graph.initializer:
            weight.raw_data = bytes(len(weight.raw_data))  # zeros compress well in git
        model = save(made, SCRATCH / "models/model.onnx")
        cli("watch", model.parent, "--recipe", "basic")
        cli("lookup", model, "--recipe", "basic", "--wait")
        cli("pin", model)
        cache.stop()
        # Remove this checkout's path from the index. VACUUM erases it from the free pages too.
        db = sqlite3.connect(cache.root / "index.sqlite3", isolation_level=None)
        db.execute("UPDATE probes SET body = replace(body, ?, '/opt/venv')", [sys.prefix])
        db.execute("VACUUM")
        db.close()
        skipped = shutil.ignore_patterns(
            "daemon.*", "staging-v1", "first-runs-v1", "ready-v1", "CACHEDIR.TAG"
        )
        shutil.copytree(SCRATCH, target, ignore=skipped)
        shutil.rmtree(target / "models")
        (target / "status.json").write_text(json.dumps(cli_json("status"), indent=1) + "\n")
    finally:
        cache.stop()
        shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
