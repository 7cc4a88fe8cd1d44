"""The C client, compiled for aarch64."""

import random
from hashlib import blake2b, sha256

import pytest

from ortcache._common.content import PIECE_BYTES
from tests.arm.programs import compile_c, export, worth_caching
from tests.bundles.test_serving import flip
from tests.support.graphs import layers, save
from tests.support.harness import ROOT, cli, run


def test_a_hit_from_the_daemon(apps, cache, path):
    cache.configure("build.min_saving = 0")
    command = (*apps.c, f"path={save(worth_caching(0), path)}")
    cli("daemon", "start")
    expected = run(*command).stdout
    assert cli("run", "--wait", "--", *command).stdout == expected
    assert cli("run", "--require-hit", "--", *command).stdout == expected
    assert cache.counter("builds") == 1
    save(worth_caching(1), path)
    assert cli("run", "--", *command).stdout == run(*command).stdout != expected


def test_a_bundle_with_a_model_of_several_pieces(apps, cache, path, tmp_path):
    assert save(layers(*range(70)), path).stat().st_size > PIECE_BYTES
    bundle = export(tmp_path / "bundle", path, "--python", apps.library)
    cache.stop()
    assert apps.from_bundle("c", bundle, path)["state"] == "hit"
    for in_each_piece in (100_003, -100_003):
        flip(path, in_each_piece)
        assert "differs from what was exported" in apps.from_bundle("c", bundle, path)["reason"]
        flip(path, in_each_piece)


# Every CPU model of qemu has the SHA-2 instructions, so a macro selects the plain code.
@pytest.mark.parametrize("flags", [(), ("-DWITHOUT_SHA_INSTRUCTIONS",)], ids=["quick", "plain"])
def test_the_hashes(tmp_path, flags):
    sources = (
        ROOT / name for name in ("tests/arm/hashes.c", "native/sha256.c", "native/blake2b.c")
    )
    program = compile_c(tmp_path / "hashes", *flags, *sources)
    (tmp_path / "data").write_bytes(data := random.Random(0).randbytes(700))
    expected = [
        f"{sha256(data[:size]).hexdigest()} {blake2b(data[:size], digest_size=16).hexdigest()}"
        for size in range(len(data) + 1)
    ]
    # qemu logs each instruction that it translates.
    log = tmp_path / "instructions"
    env = {"QEMU_LOG": "in_asm", "QEMU_LOG_FILENAME": str(log)}
    with (tmp_path / "data").open("rb") as file:
        assert run(program, stdin=file, env=env).stdout.splitlines() == expected
    assert ("sha256h2" in log.read_text()) == (not flags)
