"""Small virtual environments, which borrow their packages from another and are made in no time."""

import os
import sysconfig
import venv
from pathlib import Path

from tests.support.harness import run
from tests.support.systems import WINDOWS

# Prints how each model was served.
APP = """import sys, onnxruntime as o
for path in sys.argv[1:]:
    print(getattr(getattr(o.InferenceSession(path), "ortcache", None), "state", "off"))"""


def site_of(python):
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(run(python, "-c", code).stdout.strip())


def layered(folder, base=None):
    """Return the interpreter of one that, as under `uv run --with`, has another's site-packages.

    Python reads no .pth file there, so an editable ortcache is not visible.
    """
    venv.create(folder, symlinks=not WINDOWS)
    python = Path(folder, "Scripts/python.exe" if WINDOWS else "bin/python")
    packages = site_of(base) if base else sysconfig.get_path("purelib")
    (site_of(python) / "packages.pth").write_text(str(packages))
    return python


def whole(folder):
    """Return the interpreter of one that, as under tox, takes its packages with it when it goes."""
    venv.create(folder, symlinks=True)
    site = site_of(python := Path(folder, "bin/python"))
    for name in ("onnxruntime", "numpy", "numpy.libs"):
        os.symlink(Path(sysconfig.get_path("purelib"), name), site / name)
    return python


def files_in(folder):
    return {str(file): file.is_file() and file.read_bytes() for file in Path(folder).rglob("*")}
