"""The C library's readers of replies, bundles and records, under damage and the sanitizers.

`make fuzz` runs them for long.
"""

import json
import re
import shutil

import pytest

from ortcache._common import bundle_format, paths
from tests.support import native
from tests.support.graphs import external, save, seeded
from tests.support.harness import LONG, ROOT, cli, run


def test_no_reply_harms_it(cache, path, tmp_path):
    hit = cache.call("peek", path=str(path), wait=True, sees={}) | {"reason": "é😀\udcff\n"}
    reply = json.dumps({"id": 1, "result": hit}, separators=",:")
    sources = (ROOT / f"native/{name}.c" for name in ("answer", "files", "json", "text"))
    fuzz = native.compile_c(
        tmp_path / "fuzz", *native.SANITIZED, ROOT / "tests/native/fuzz.c", *sources
    )
    rounds, totals = 20_000, [0, 0]
    for seed in range(50 if LONG else 1):
        counts = map(int, re.findall(r"\d+", run(fuzz, seed, rounds, reply).stdout))
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
    print(f"{(seed + 1) * rounds:,} replies: {totals[0]:,} parsed, {totals[1]:,} as hits")
    assert 0 < totals[1] < totals[0] < (seed + 1) * rounds


def ask_of_native_app(app, path, tmp_path):
    """The C client reports its configuration along with a hit from a bundle."""
    (report := tmp_path / "report").touch()
    env = {paths.REPORT: str(report), paths.BUNDLE: str(tmp_path / "bundle")}
    cli("run", "--", *app.command("cores=1", f"path={path}"), env=env)
    return json.dumps(json.loads(report.read_text())["ask"])


def with_an_accelerators_rules(file):
    """Such an entry leads to the search for libraries and devices, and then does not serve."""
    entry = json.loads(file.read_text())
    entry["rules"] |= {"drivers": {"CUDAExecutionProvider": "cuda"}, "libraries": ["libc.so.*"]}
    text = json.dumps(entry).encode()
    (
        copy := file.with_name(bundle_format.entry_name(entry["source"][0]["size"], text))
    ).write_bytes(text)
    return copy


@pytest.mark.parametrize("form", [lambda made: made, external], ids=["inline", "external"])
def test_no_bundle_or_record_harms_it(app, built, cache, models, tmp_path, form):
    first, second, other = (save(form(seeded(n)), models / f"{n}/model.onnx") for n in range(3))
    bundle, way = tmp_path / "bundle", ("--python", native.library())
    cli("export", bundle, first, *way)
    (entry,) = bundle.glob("entries/*")
    cli("export", bundle, second, *way)
    ask = ask_of_native_app(app, first, tmp_path)
    cli("run", "--require-hit", "--", *app.command(f"path={first}"))
    cache.stop()
    alone = shutil.copytree(bundle, tmp_path / "accelerated")
    accelerated = with_an_accelerators_rules(alone / "entries" / entry.name)
    (alone / "entries" / entry.name).unlink()
    fuzz = native.compile_c(
        tmp_path / "fuzz", *native.SANITIZED, ROOT / "tests/native/fuzz_files.c", built / "core.a"
    )
    for folder, file, rounds in (
        (bundle, entry, 1500),
        (bundle, next(bundle.glob("index/*")), 300),
        (bundle, bundle / bundle_format.MARKER, 100),
        (alone, accelerated, 200),
        (cache.root, cache.root / paths.READY / paths.record_name(str(first)), 1500),
    ):
        seeds = range(60 if LONG else 1)
        counts = [int(run(fuzz, n, rounds, folder, file, ask, first, other).stdout) for n in seeds]
        print(f"{len(seeds) * rounds:,} versions of {file.parent.name}: {sum(counts):,} hits")
        assert sum(counts) < len(seeds) * rounds
        assert sum(counts) > 0 or file in (accelerated, bundle / bundle_format.MARKER)
