"""The same app in C and in Python, for tests that compare the two clients.

Both are unchanged programs with the variables of `ortcache env`, and use the same build of
onnxruntime. A preloaded clock fixes the CPU time that a load seems to take, so no outcome depends
on the machine's speed. In arguments and variables, `{dir}` is the folder in which the apps run.
"""

import json
import os
import subprocess

import pytest

from ortcache._common import paths
from tests.support import native
from tests.support.harness import PATIENCE, ROOT, cli, tool

CLIENTS = ("c", "python")
PYTHON_APP = """import sys, onnxruntime
onnxruntime.set_default_logger_severity(4)
for step in sys.argv[1:]:
    how, _, path = step.partition("=")
    try:
        onnxruntime.InferenceSession(path if how == "path" else open(path, "rb").read())
        print("loaded")
    except Exception:
        print("error")"""
# Each reading of the thread's CPU time is LOAD_MICROSECONDS later than the one before.
CLOCK = """#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
    static _Thread_local long long now;
    if (clock != CLOCK_THREAD_CPUTIME_ID) return syscall(SYS_clock_gettime, clock, time);
    now += atoll(getenv("LOAD_MICROSECONDS"));
    *time = (struct timespec){now / 1000000, now % 1000000 * 1000};
    return 0;
}"""
QUICK, SLOW = 0.002, 2.0


class Apps:
    """Runs the same sessions from C or from Python."""

    def __init__(self, folder):
        load = ROOT / "tests/native/load.c"
        library = f'-DLIBRARY="{native.library("native-apps")}"'
        self.commands = {
            "c": [native.compile_c(folder / "app", load, library)],
            "python": [tool("native-apps"), "-c", PYTHON_APP],
        }
        clock = native.compile_text(folder / "clock.so", CLOCK, *native.SHARED)
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("ORTCACHE_", "XDG_"))
        }
        self.env |= json.loads(cli("env", "--json", env={paths.BYTES: "1"}).stdout)
        self.env["LD_PRELOAD"] += f":{clock}"

    def outcomes(self, client, folder, sessions, env, load_seconds=SLOW):
        """Return the path, state and reason that the client reports for each session."""
        report = folder / "report"
        report.write_text("")
        env = self.env | {"HOME": "{dir}/home", paths.REPORT: str(report)} | env
        env["LOAD_MICROSECONDS"] = str(round(load_seconds * 1e6))
        done = subprocess.run(
            [*self.commands[client], *(one.replace("{dir}", str(folder)) for one in sessions)],
            env={k: v.replace("{dir}", str(folder)) for k, v in env.items() if v is not None},
            cwd=folder,
            capture_output=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        lines = map(json.loads, report.read_bytes().splitlines())
        reported = [(line["path"], line["state"], line["reason"]) for line in lines]
        return done.stdout.decode().split(), reported

    def states(self, client, folder, sessions, env):
        return [outcome[1:] for outcome in self.outcomes(client, folder, sessions, env)[1]]


@pytest.fixture(scope="session")
def apps(tmp_path_factory):
    return Apps(tmp_path_factory.mktemp("apps"))
