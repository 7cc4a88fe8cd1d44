"""The C library under the thread sanitizer, in an app that creates sessions in several threads."""

import json
import os
import shutil

import pytest

from ortcache._common import paths
from tests.support import native
from tests.support.graphs import save, seeded
from tests.support.harness import ROOT, cli, missing, program, run, until

# These libraries are not instrumented, so the sanitizer sees their allocations and copies but not
# the atomic operations that order them. A race between two accesses of ours is still reported.
UNINSTRUMENTED = ("libonnxruntime.so", "libstdc++.so", "libc.so", "ld-linux")
# One session is shared. Each of 4 threads then loads 2 models in 2 ways, in each of 4 rounds.
SESSIONS = 1 + 4 * 2 * 2 * 4


@pytest.fixture
def app(cache, models, tmp_path):
    """Returns a function that runs the app, and returns the state of each session."""
    # Older sanitizers cannot start with the address randomization of recent kernels.
    fixed_addresses = (program("setarch"), os.uname().machine, "-R")
    if run(*fixed_addresses, "true", code=None).returncode:
        missing("address randomization cannot be turned off here")
    built = native.compile_c(
        tmp_path / "threads",
        *("-g", "-O1", "-fsanitize=thread", "-Wl,--disable-new-dtags"),
        ROOT / "tests/native/threads.c",
        *native.CORE,
        *native.linked_with_ort(),
    )
    files = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(2)]
    report, suppressions = tmp_path / "report", tmp_path / "suppressions"
    kinds = ("race", "mutex", "deadlock", "thread")
    suppressions.write_text("".join(f"{k}:{name}\n" for k in kinds for name in UNINSTRUMENTED))
    env = {
        "TSAN_OPTIONS": f"suppressions={suppressions}:atexit_sleep_ms=0",
        paths.BYTES: "1",
        paths.REPORT: str(report),
        paths.DAEMON_PYTHON: shutil.which("true"),
    }

    def states():
        report.write_text("")
        assert "ThreadSanitizer" not in run(*fixed_addresses, built, *files, env=env).stderr
        return [json.loads(line)["state"] for line in report.read_text().splitlines()]

    return states


def test_no_data_race_without_a_daemon_on_misses_or_on_hits(app, cache):
    cache.configure("[build]\nmin_saving = 0")
    assert len(app()) == SESSIONS
    until(lambda: not paths.is_locked(str(cache.root)))
    cli("daemon", "start")
    until(lambda: app() == ["hit"] * SESSIONS)
    assert len(os.listdir(cache.root / paths.COPIES)) == 2
    assert not os.listdir(cache.root / "first-runs-v1")
