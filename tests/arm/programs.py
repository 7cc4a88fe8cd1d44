"""Compiles programs for Arm, exports bundles, and runs the same session from C and from Python."""

import json
import os
import sys
from pathlib import Path

import pytest

from ortcache._common import paths
from ortcache.cli import preload
from tests.support.graphs import slow
from tests.support.harness import ROOT, run
from tests.support.systems import NO_STORE

TOOLS = ROOT / ".tools/arm"
CLIENTS = ("c", "python")
PYTHON_APP = """import sys, numpy, onnxruntime, ortcache
load = ortcache.session if sys.argv[2] == "cached" else onnxruntime.InferenceSession
x = numpy.arange(64, dtype="float32").reshape(2, 32) / 7
print(load(sys.argv[1]).run(None, {"x": x})[0].tobytes().hex())"""
# The command line, but no entry is marked as slower than a plain load. Under an emulator, that
# comparison could go either way.
UNTIMED_CLI = """import math
from ortcache.cli import export, main
assert export.SLOWER_SECONDS
export.SLOWER_SECONDS = math.inf
main.main()"""


def compile_c(target, *arguments):
    """Compile and link with the headers of ORT and of ortcache, and return ``target``."""
    folders = (next(TOOLS.glob("headers/include/**/onnxruntime_c_api.h")).parent, ROOT / "native")
    flags = ("-O2", "-D_GNU_SOURCE", "-pthread", *(f"-I{folder}" for folder in folders))
    loader = f"-Wl,--dynamic-linker={os.environ['ARM_LOADER']}"  # see qemu.sh
    run(os.environ["CC"], *flags, loader, "-o", target, *arguments)
    return target


def worth_caching(seed):
    """Return a model whose artifact is clearly faster, so that a default session is given it."""
    return slow(seed, steps=500)


def export(bundle, *arguments, python=sys.executable, wrapper=()):
    run(*wrapper, python, "-P", "-c", UNTIMED_CLI, "export", bundle, *arguments)
    return bundle


class Apps:
    """An app in C and one in Python, which load a model, run it, and print its results.

    Both use the onnxruntime in this interpreter's wheel.
    """

    def __init__(self, folder, python=sys.executable):
        self.python = python
        wheel = "lib/*/site-packages/onnxruntime"
        self.library = next(Path(python).parents[1].glob(f"{wheel}/capi/libonnxruntime.so.*"))
        self.c = (compile_c(folder / "app", ROOT / "tests/native/app.c"), f"library={self.library}")
        self._report = folder / "report"

    def from_bundle(self, client, bundle, path, *, wrapper=()):
        """Return the client's report of a session that has this bundle and no store.

        The session must give the same results as a plain one under the same wrapper.
        """
        if client == "c":
            plain = (*self.c, f"path={path}")
            cached = ("env", f"LD_PRELOAD={preload.library()}", *plain)
        else:
            app = (self.python, "-c", PYTHON_APP, path)
            plain, cached = (*app, "plain"), (*app, "cached")
        expected = run(*wrapper, *plain).stdout
        assert expected and not expected.startswith("error")
        self._report.write_text("")
        env = {paths.BUNDLE: str(bundle), paths.REPORT: str(self._report), "ORTCACHE_DIR": NO_STORE}
        assert run(*wrapper, *cached, env=env).stdout == expected
        return json.loads(self._report.read_text())


@pytest.fixture(scope="session")
def apps(tmp_path_factory):
    return Apps(tmp_path_factory.mktemp("apps"))
