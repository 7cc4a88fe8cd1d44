"""A scratch cache with its real daemon, and ways to wait for it."""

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
LONG = bool(os.environ.get("ORTCACHE_TEST_LONG"))
PATIENCE = 90
_X86 = ("x86_64", "AMD64")
# The earlier releases that scripts/install-tools.sh installs from the repository's history.
_RELEASE_COMMITS = {"ortcache-0.1.0": "fdf3a9e", "ortcache-0.2.0": "393aae4"}


def missing(reason):
    """Skip, unless the run is one in which everything must be there."""
    if os.environ.get("ORTCACHE_TEST_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(reason)


def tool(name, program="python"):
    path = ROOT / ".tools" / name / "bin" / program
    if WINDOWS:
        if name not in ("openvino", "onnxruntime-1.24"):
            pytest.skip(f"{name} is installed for Linux only")
        path = ROOT / ".tools/windows" / name / "Scripts/python.exe"
    if name.startswith(("openvino", "plugins", "vulkan")) and platform.machine() not in _X86:
        pytest.skip(f"{name} is for x86-64 only")
    if not path.exists():
        commit = _RELEASE_COMMITS.get(name)
        if commit and run("git", "cat-file", "-e", commit, cwd=ROOT, code=None).returncode:
            pytest.skip(f"this clone lacks the commit of {name}")
        missing(f"{name} is not installed; run `make tools`")
    return str(path)


def program(name):
    if WINDOWS and not shutil.which(name):
        pytest.skip(f"{name} is installed for Linux only")
    return shutil.which(name) or missing(f"{name} is not on PATH")


def download(repository, file):
    if WINDOWS:
        pytest.importorskip("huggingface_hub", reason="models are downloaded on Linux only")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:
        missing(f"{repository} cannot be downloaded: {error}")


def until(condition, seconds=PATIENCE):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return found


def freeze(process):
    """SIGSTOP reaches the threads one by one."""
    process.suspend()

    def stopped():
        with contextlib.suppress(OSError):
            tasks = Path(f"/proc/{process.pid}/task").glob("*/stat")
            return all(task.read_text().rpartition(")")[2].split()[0] in "TZ" for task in tasks)

    until(stopped)


def run(*command, code=0, env=None, **kwargs):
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
    if run("unshare", "-m", "true", code=None).returncode:
        missing("a mount namespace needs root")
    script = "".join(f"mount --bind '{source}' '{target}' && " for source, target in mounts)
    return run("unshare", "-m", "sh", "-c", script + 'exec "$@"', "sh", *command, **kwargs)


def cli(*arguments, code=0, **kwargs):
    done = run(ORTCACHE, *arguments, code=code, **kwargs)
    assert "Traceback" not in done.stderr
    return done


def cli_json(*arguments, **kwargs):
    return json.loads(cli(*arguments, "--json", **kwargs).stdout)


def on_terminal(*arguments, **env):
    ours, theirs = os.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "LINES": "24", "NO_COLOR": "", **env}
    with subprocess.Popen([ORTCACHE, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):
            while True:
                shown += screen.read(4096)
    return shown.decode()


def app(python, code, *arguments, **kwargs):
    """Run an app under some interpreter, and return the JSON on its last line."""
    return json.loads(run(python, "-c", code, *arguments, **kwargs).stdout.splitlines()[-1])


class Client:
    """A bare connection, to a socket or a pipe."""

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
        self.channel.detach()
        os.close(self._fd)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Cache:
    def __init__(self, root, config):
        self.root, self.config = Path(root), Path(config)
        self.env = {"ORTCACHE_DIR": str(root), "ORTCACHE_CONFIG": str(config)}

    @contextlib.contextmanager
    def current(self):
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
        return next((m for m in self.status()["models"] if m["path"] == str(path)), {})

    def state(self, path):
        return self.model(path).get("state")

    def await_build(self, path, count):
        until(lambda: self.counter("builds") >= count and self.state(path) == "ready")
        assert self.counter("builds") == count

    def history(self, path):
        events = self.call("explain", path=str(path))["history"]
        return "\n".join(f"{event['kind']}: {event['text']}" for event in events)

    def pid(self):
        return DaemonLock(self.root / "daemon.lock").holder()

    def stop(self):
        with self.current():
            control.stop()

    def folders(self):
        return sorted((self.root / "artifacts-v1").iterdir())

    def staged(self):
        return list((self.root / "staging-v1").iterdir())

    def connect(self):
        return Client(paths.socket_path(str(self.root)))

    def listens(self):
        return connection.listens(paths.socket_path(str(self.root)))

    def processes(self):
        """The daemons and workers of this cache alone."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                python, last = (words := process.cmdline() or [""])[0], "".join(words[-2:])
                is_ours = any(
                    name in last for name in ("ortcache.daemon", "workers.files", "session.py")
                )
                # There a virtual environment's python.exe only starts the real one.
                is_ours = is_ours and not (WINDOWS and "Scripts" in python)
                if is_ours and process.environ().get("ORTCACHE_DIR") == str(self.root):
                    found.append(process)
        return found

    def kill(self):
        psutil.Process(self.pid()).kill()

    def workers(self):
        pid = self.pid()
        return [process for process in self.processes() if process.pid != pid]

    def close(self):
        self.stop()
        try:
            until(lambda: not self.processes(), 15)
        finally:
            for process in self.processes():
                process.kill()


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
    """Holds each compile at its start, so that a race can be repeated."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(GATE)
        (folder / "closed").touch()

    def arrivals(self):
        files = sorted(self.folder.glob("*.pid"), key=lambda file: file.stat().st_mtime_ns)
        return [int(file.name.partition(".")[0]) for file in files]

    def await_arrival(self, number=1):
        return until(lambda: self.arrivals()[number - 1 :])[0]

    def open(self):
        (self.folder / "closed").unlink()
