"""The bindings for Go, Rust, Java and C#, as ``bindings.c`` imitates them."""

import shutil
import tempfile

import pytest

from tests.native.test_bundles import only
from tests.support import native
from tests.support.harness import ROOT, cli, run, until


@pytest.mark.parametrize("language", ["go", "rust", "java", "csharp"])
def test_a_binding_hits_with_a_daemon_a_record_or_a_bundle(cache, path, tmp_path, language):
    cache.configure("[build]\nmin_saving = 0")
    app = native.compile_c(tmp_path / "app", ROOT / "tests/native/bindings.c")
    library = native.library("native-apps")

    def output(*before, **variables):
        """Each start has the library under another path."""
        folder = tempfile.mkdtemp(dir=tmp_path)
        name = "onnxruntime.so" if language == "go" else "libonnxruntime.so"
        copy = shutil.copy(library, f"{folder}/{name}")
        found_by = {"go": {"LD_LIBRARY_PATH": folder}, "rust": {"ORT_DYLIB_PATH": copy}}
        env = found_by.get(language, {}) | variables
        return run(*before, app, language, copy, path, env=env)

    def assert_hits(source, **variables):
        done = output(*native.RUN, ORTCACHE_LOG="-", **variables)
        first = next(line for line in done.stderr.splitlines() if " hit" in line)
        assert source in first and done.stdout == plain
        return done.stderr.count("] hit ")

    plain = output().stdout
    cli("export", tmp_path / "bundle", path, "--python", library)
    count = len(plain.splitlines())
    assert assert_hits("from a bundle", **only(tmp_path / "bundle")) == count
    until(lambda: assert_hits("the daemon answered") == count)
    cache.stop()
    assert_hits("from the ready records")
    until(cache.listens)
    assert cache.counter("builds") == 1
