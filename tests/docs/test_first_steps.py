"""The README and "Getting started" work as written, in a fresh clone and an empty home."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import systems
from tests.support.harness import ROOT, download, program, run
from tests.support.manual import FIRST_STEPS, blocks, run_console_blocks
from tests.support.native import PIPER


@pytest.mark.parametrize("page", FIRST_STEPS)
@systems.shell
def test_first_steps(page, cache, tmp_path):
    for name in run("git", "ls-files", cwd=ROOT).stdout.splitlines():
        (copy := tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)
    (programs := tmp_path / ".local/bin").mkdir(parents=True)
    (programs / "python3").symlink_to(os.path.realpath(sys.executable))
    (programs / "uv").symlink_to(uv := program(str(Path(sys.executable).with_name("uv"))))
    others = [one for one in os.get_exec_path() if not Path(one, "ortcache").exists()]
    env = {
        "HOME": str(tmp_path),
        "PATH": os.pathsep.join([str(programs), *others]),
        "XDG_DATA_HOME": str(tmp_path / ".local/share"),
        "UV_TOOL_DIR": str(tmp_path / "tools"),
        "UV_TOOL_BIN_DIR": str(programs),
        # The two caches only save downloads.
        "UV_CACHE_DIR": run(uv, "cache", "dir").stdout.strip(),
        "HF_HUB_CACHE": str(_hub_cache(download(*PIPER))),
    }
    assert blocks(page, "console")
    run_console_blocks(page, cwd=tmp_path / "clone", env=env)


def _hub_cache(model):
    return next(folder.parent for folder in model.parents if folder.name.startswith("models--"))
