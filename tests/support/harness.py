"""Helpers for tests that use the real daemon and the real command line.

``Cache`` is a scratch cache folder with its daemon, ``run`` and ``cli`` run programs, and ``until``
and ``Gate`` let a test wait for a condition or repeat a race without depending on timing.
"""

import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ortcache import host
from ortcache._common import paths
from ortcache._resolvers import connection
from ortcache.cli import control
from ortcache.daemon.lock import DaemonLock
from tests.support.systems import WINDOWS, WINE, WINE_NOISE

ROOT = Path(__file__).parents[2]
ORTCACHE = str(Path(sys.executable).with_name("ortcache" + host.PROGRAM_SUFFIX))
# Set by `make soak`, `make conformance` and `make fuzz`, which run the long versions of some tests.
LONG = bool(os.environ.get("ORTCACHE_TEST_LONG"))
# The seconds after which a wait counts as a hang. It is generous, for slow and busy machines.
PATIENCE = 90
_X86 = ("x86_64", "AMD64")
# The earlier releases that scripts/install-tools.sh installs from the repository's history.
_RELEASE_COMMITS = {"ortcache-0.1.0": "fdf3a9e", "ortcache-0.2.0": "393aae4"}


def missing(reason):
    """Skip a test that lacks a program or a download. In CI, which allows no skips, fail it."""
    if os.environ.get("ORTCACHE_TEST_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(reason)


def tool(name, program="python"):
    """Return the path of a program in one of the environments that `make tools` installs."""
    path = ROOT / ".tools" / name / "bin" / program
    if WINDOWS:
        if name not in ("openvino", "onnxruntime-1.24"):
            pytest.skip(f"{name} is installed for Linux only")
        path = ROOT / ".tools/windows" / name / "Scripts/python.exe"
    if name.startswith(("openvino", "plugins", "vulkan", "gpu")) and platform.machine() not in _X86:
        pytest.skip(f"{name} is for x86-64 only")
    if not path.exists():
        commit = _RELEASE_COMMITS.get(name)
        if commit and run("git", "cat-file", "-e", commit, cwd=ROOT, code=None).returncode:
            pytest.skip(f"this clone lacks the commit of {name}")
        missing(f"{name} is not installed; run `make tools`")
    return str(path)


def program(name):
    """Return the path of a program on PATH."""
    if WINDOWS and not shutil.which(name):
        pytest.skip(f"{name} is installed for Linux only")
    return shutil.which(name) or missing(f"{name} is not on PATH")


def download(repository, file):
    """Return the local path of a file from the Hugging Face Hub."""
    if WINDOWS:
        pytest.importorskip("huggingface_hub", reason="models are downloaded on Linux only")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:
        missing(f"{repository} cannot be downloaded: {error}")


def until(condition, seconds=PATIENCE):
    """Call ``condition`` until it returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return found


def freeze(process):
    """Suspend a process, and wait until SIGSTOP has reached each of its threads."""
    process.suspend()

    def stopped():
        with contextlib.suppress(OSError):
            tasks = Path(f"/proc/{process.pid}/task").glob("*/stat")
            return all(task.read_text().rpartition(")")[2].split()[0] in "TZ" for task in tasks)

    until(stopped)


def run(*command, code=0, env=None, **kwargs):
    """Run a command with ``env`` added, and check its exit code unless ``code`` is None."""
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=4 * PATIENCE,
        env={**os.environ, **(env or {})},
        **kwargs,
    )
    if WINE and done.stderr:
        done.stderr = done.stderr.replace(f"{WINE_NOISE}\n", "")
    assert code in (None, done.returncode), f"{done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def inside(mounts, *command, **kwargs):
    """Run a command in its own mount namespace, with these (source, target) bind mounts."""
    if run("unshare", "-m", "true", code=None).returncode:
        missing("a mount namespace needs root")
    script = "".join(f"mount --bind '{source}' '{target}' && " for source, target in mounts)
    return run("unshare", "-m", "sh", "-c", script + 'exec "$@"', "sh", *command, **kwargs)


def cli(*arguments, code=0, **kwargs):
    """Run `ortcache`, and check that it prints no traceback."""
    done = run(ORTCACHE, *arguments, code=code, **kwargs)
    assert "Traceback" not in done.stderr
    return done


def cli_json(*arguments, **kwargs):
    return json.loads(cli(*arguments, "--json", **kwargs).stdout)


def on_terminal(*arguments, **env):
    """Run `ortcache` on a pseudo-terminal of 80 by 24, and return all that it prints."""
    ours, theirs = os.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "LINES": "24", "NO_COLOR": "", **env}
    with subprocess.Popen([ORTCACHE, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        # Reading a terminal whose other end is closed raises EIO.
        with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):
            while True:
                shown += screen.read(4096)
    return shown.decode()


def app(python, code, *arguments, **kwargs):
    """Run Python code under this interpreter, and return the JSON on its last line of output."""
    return json.loads(run(python, "-c", code, *arguments, **kwargs).stdout.splitlines()[-1])


class Client:
    """A raw connection to the daemon's socket or named pipe, for tests of the protocol."""

    def __init__(self, path):
        self._fd = host.connect(str(path), PATIENCE)
        self.channel = host.channel(self._fd)
        self.channel.settimeout(PATIENCE)
        self.sendall, self.recv = self.channel.sendall, self.channel.recv

    def lines(self):
        unread = b""
        while data := self.recv(1 << 16):
            *lines, unread = (unread + data).split(b"\n")
            yield from lines

    def close(self):
        os.close(self._fd)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Cache:
    """A cache folder and its settings file. Its daemon starts at the first call that needs it."""

    def __init__(self, root, config):
        self.root, self.config = Path(root), Path(config)
        self.env = {"ORTCACHE_DIR": str(root), "ORTCACHE_CONFIG": str(config)}

    @contextlib.contextmanager
    def current(self):
        """Make this the cache that the client and any child processes use."""
        with pytest.MonkeyPatch.context() as patch:
            for name, text in self.env.items():
                patch.setenv(name, text)
            yield self

    def configure(self, text):
        self.config.write_text(text, "utf-8")

    def call(self, method, **params):
        with self.current():
            return connection.call(method, params)

    def status(self):
        return self.call("status")

    def counter(self, name):
        return self.status()["counters"][name]

    def model(self, path):
        """Return the model's row in `status`, which is empty if the daemon does not know it."""
        return next((m for m in self.status()["models"] if m["path"] == str(path)), {})

    def state(self, path):
        return self.model(path).get("state")

    def await_build(self, path, count):
        """Wait until the model is ready, and check that the total of builds is ``count``."""
        until(lambda: self.counter("builds") >= count and self.state(path) == "ready")
        assert self.counter("builds") == count

    def history(self, path):
        """Return the events that `explain` lists for the model, one on each line."""
        events = self.call("explain", path=str(path))["history"]
        return "\n".join(f"{event['kind']}: {event['text']}" for event in events)

    def pid(self):
        return DaemonLock(self.root / "daemon.lock").holder()

    def stop(self):
        with self.current():
            control.stop()

    def folders(self):
        """Return the folder of each stored artifact."""
        return sorted((self.root / "artifacts-v1").iterdir())

    def staged(self):
        """Return the temporary folders of unfinished builds."""
        return list((self.root / "staging-v1").iterdir())

    def connect(self):
        return Client(paths.socket_path(str(self.root)))

    def listens(self):
        return connection.listens(paths.socket_path(str(self.root)))

    def processes(self):
        """Return the daemons and workers of this cache, and of no other."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if not _is_daemon_or_worker(process.cmdline()):
                    continue
                if process.environ().get("ORTCACHE_DIR") == str(self.root):
                    found.append(process)
        return found

    def kill(self):
        psutil.Process(self.pid()).kill()

    def workers(self):
        pid = self.pid()
        return [process for process in self.processes() if process.pid != pid]

    def close(self):
        """Stop the daemon, and fail if any of this cache's processes outlives it."""
        self.stop()
        try:
            until(lambda: not self.processes(), seconds=15)
        finally:
            for process in self.processes():
                process.kill()


def _is_daemon_or_worker(words):
    # On Windows, a virtual environment's python.exe is only a launcher for the real one.
    if not words or (WINDOWS and "Scripts" in words[0]):
        return False
    last_words = "".join(words[-2:])
    return any(name in last_words for name in ("ortcache.daemon", "workers.files", "session.py"))


# The sitecustomize module with which ``Gate`` pauses a worker when it reads an order to compile.
GATE = """
import os, sys, time

class Gated:
    def readline(self):
        line = sys.__stdin__.readline()
        here = os.path.dirname(__file__)
        if '"optimized_model_filepath"' in line:
            open(f"{here}/{os.getpid()}.{time.monotonic_ns()}.pid", "w").close()
            while os.path.exists(here + "/closed"):
                time.sleep(0.01)
        return line

if sys.orig_argv[-1].endswith("session.py"):
    sys.stdin = Gated()
"""


class Gate:
    """Pauses each compile at its start until ``open`` is called, so that a race can be repeated.

    It affects a daemon that was started with its folder on PYTHONPATH.
    """

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(GATE)
        (folder / "closed").touch()

    def arrivals(self):
        """Return the worker's process id for each compile that has started, oldest first."""
        files = sorted(self.folder.glob("*.pid"), key=lambda file: file.stat().st_mtime_ns)
        return [int(file.name.partition(".")[0]) for file in files]

    def await_arrival(self, number=1):
        """Wait for the compile with this number, counted from 1, and return its process id."""
        return until(lambda: self.arrivals()[number - 1 :])[0]

    def open(self):
        (self.folder / "closed").unlink()
