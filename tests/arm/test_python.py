"""The main job and a bundle, with Arm's own Python and wheels."""

import os
import platform

import onnxruntime as ort

import ortcache
from tests.arm.programs import export, worth_caching
from tests.support.awkward import convolution, half_precision
from tests.support.graphs import observe, plain, save, seeded
from tests.support.harness import cli
from tests.support.systems import NO_STORE


def overwrite(path, made):
    """Save another model of the same size, and put the file's times back."""
    before = path.stat()
    os.utime(save(made, path), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_the_main_job(cache, path):
    assert platform.machine() == "aarch64"
    save(worth_caching(0), path)
    cache.configure("build.min_saving = 0")
    # A default session does not wait for a daemon that is slow to start.
    cli("daemon", "start")
    for builds in (1, 2):
        first = ortcache.session(path)
        # The daemon may have rebuilt the overwritten model already.
        assert first.ortcache.state != "hit" or builds == 2
        assert observe(first) == plain(path)
        cache.await_build(path, builds)
        session = ortcache.session(path)
        assert type(session) is ort.InferenceSession
        assert (session.ortcache.state, session.ortcache.reason) == ("hit", None)
        assert observe(session) == plain(path)
        overwrite(path, worth_caching(builds))


def test_a_bundle(cache, models, path, tmp_path, monkeypatch):
    others = [
        save(make(), models / f"{make.__name__}.onnx") for make in (convolution, half_precision)
    ]
    bundle = export(tmp_path / "bundle", path, *others)
    cache.stop()
    monkeypatch.setenv("ORTCACHE_BUNDLE", str(bundle))
    monkeypatch.setenv("ORTCACHE_DIR", NO_STORE)
    for one in (path, *others):
        session = ortcache.session(one)
        assert (session.ortcache.state, session.ortcache.reason) == ("hit", None)
        assert observe(session) == plain(one)

    overwrite(path, seeded(1))
    session = ortcache.session(path)
    assert "differs from what was exported" in session.ortcache.reason
    assert observe(session) == plain(path)
