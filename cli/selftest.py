"""The self-test of `ortcache doctor`, which builds a tiny model, loads its artifact and runs it.

It runs as a program of its own, so that a crash in onnxruntime is a finding. It uses a scratch
store with its own daemon, which leaves the user's artifacts and counters as they were. It prints
nothing if all is well, and otherwise exits with the cause as its last line.
"""

import os
import sys
import tempfile
from pathlib import Path

import ortcache
from ortcache._common import paths
from ortcache.cli import control
from ortcache.config import reading
from ortcache.model import tiny
from ortcache.store.paths import StorePaths


def main() -> str | None:
    """Return what went wrong, if anything."""
    settings, store = reading.load(), StorePaths()
    # Inside the real store, if there is one, so that its file system is tested too. Not in its
    # staging folder, which a daemon empties when it starts.
    parent = store.root if store.staging.is_dir() else None
    with tempfile.TemporaryDirectory(
        prefix="doctor-", dir=parent, ignore_cleanup_errors=True
    ) as name:
        scratch = Path(name)
        # The user's limits apply, but not their watched folders or their shared cache. Free space
        # is another check of doctor's.
        (scratch / "config.toml").write_text(
            f"store.max_size = {int(settings.store.max_size)}\nstore.min_free = 0\n"
            f"build.timeout = {float(settings.build.timeout)}\n"
        )
        for variable in ("ORTCACHE_REMOTE", "ORTCACHE_DISABLE", paths.BUNDLE, paths.REPORT):
            os.environ.pop(variable, None)
        os.environ["ORTCACHE_DIR"] = str(scratch / "cache")
        os.environ["ORTCACHE_CONFIG"] = str(scratch / "config.toml")
        try:
            return _build_and_run(scratch / "tiny.onnx")
        finally:
            control.stop()


def _build_and_run(model: Path) -> str | None:
    import numpy
    import onnxruntime

    model.write_bytes(tiny.model().SerializeToString())
    cached = ortcache.session(model, wait=True)
    if cached.ortcache.state != "hit":
        return str(cached.ortcache.reason)
    plain = onnxruntime.InferenceSession(model)
    feed = {one.name: numpy.ones(one.shape, numpy.float32) for one in plain.get_inputs()}
    if not numpy.array_equal(cached.run(None, feed), plain.run(None, feed)):
        return "its artifact gives other results than the model"
    return None


if __name__ == "__main__":
    sys.exit(main())
