"""How the C client starts the daemon, and copes with a silent one."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from ortcache._common import paths
from tests.support.graphs import save, slow
from tests.support.harness import ORTCACHE, ROOT, cli, freeze, run, until
from tests.support.native import compile_c, library, sessions_in


@pytest.fixture
def app(tmp_path):
    return compile_c(tmp_path / "app", ROOT / "tests/native/app.c"), f"library={library()}"


class Starter:
    """Stands in for the daemon's interpreter. It counts each start, and holds it until released."""

    def __init__(self, folder, then):
        self.file, self.starts, self.closed = (folder / n for n in ("python", "starts", "closed"))
        self.starts.touch()
        self.closed.touch()
        wait = f"while [ -e {self.closed} ]; do sleep 0.05; done"
        self.file.write_text(f"#!/bin/sh\necho >> {self.starts}\n{wait}\n{then}\n")
        self.file.chmod(0o755)
        self.run = (ORTCACHE, "run", "--summary", "--", "env", f"{paths.DAEMON_PYTHON}={self.file}")

    def count(self):
        return len(self.starts.read_text())

    def release(self):
        self.closed.unlink(missing_ok=True)


@pytest.fixture
def starter(cache, tmp_path):
    made = []

    def make(then=f'exec {sys.executable} "$@"'):
        made.append(Starter(tmp_path, then))
        return made[-1]

    yield make
    for one in made:
        one.release()
    until(lambda: not paths.is_locked(str(cache.root)))


def test_many_apps_and_sessions_start_one_daemon(cache, app, starter, models, path):
    cache.configure("[build]\nmin_saving = 0")
    held, heavy = starter(), save(slow(0), models / "slow.onnx")
    for last in (path, heavy):
        said = run(*held.run, *app, *[f"path={path}"] * 5, f"path={last}").stderr
        assert said.count("one is being started") == 6
    assert paths.is_locked(str(cache.root))
    held.release()
    until(lambda: not paths.is_locked(str(cache.root)))
    assert held.count() == 1 and cache.listens()
    # Sessions that started nothing have left word of their misses too.
    until(lambda: cache.state(heavy) == "ready")
    assert not (cache.root / paths.START_LOG).exists()


def test_a_session_with_a_provider_waits_for_a_slow_start(cache, app, starter, path):
    held = starter()
    steps = (f"library={library('openvino')}", "openvino", f"path={path}")
    command = list(map(str, (*held.run, app[0], *steps)))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as running:
        try:
            until(held.count)
            with pytest.raises(subprocess.TimeoutExpired):
                running.wait(3)  # longer than a silent daemon is given
        finally:
            held.release()
        assert b"the app waited for the build" in running.stderr.read()
    assert held.count() == 1


@pytest.mark.parametrize(
    "then, reason",
    [("echo noise >&2; echo 100% broken >&2; exit 1", "100% broken"), ("exit 1", "it ended while")],
)
def test_a_failed_start_is_reported_and_never_waited_for_again(
    cache, app, starter, path, then, reason
):
    failing = starter(then)
    failing.release()
    steps = (app[0], f"library={library('openvino')}", "openvino", *[f"path={path}"] * 3)
    said = f"the daemon could not be started, at the last try: {reason}"
    assert run(*failing.run, *steps).stderr.count(said) == 3
    until(lambda: not paths.is_locked(str(cache.root)))
    # Once the pause is over it is tried again, in the background. This start does not end.
    failing.closed.touch()
    before = failing.count()
    os.utime(cache.root / paths.START_LOG, (0, 0))
    assert run(*failing.run, *steps).stderr.count(said) == 3
    until(lambda: failing.count() == before + 1)
    failing.release()
    cli("build", path, "--python", library())
    assert run(*failing.run, *app, f"path={path}").stderr.split()[1] == "hit"


def test_no_start_follows_a_failure_at_once(cache, app, starter, path):
    held, command = starter("exit 1"), (*app, *[f"path={path}"] * 3)
    cache.root.mkdir(mode=0o700)
    log = cache.root / paths.START_LOG
    log.write_text("broken\n")
    before = log.stat().st_mtime
    assert run(*held.run, *command).stderr.count("at the last try: broken") == 3
    # A start rewrites the log. On a slow machine one may be due, but never before the pause ends.
    assert log.stat().st_mtime == before or log.stat().st_mtime - before > 4


def test_a_missing_daemon_program_is_named(cache, app, path):
    for variable, reason in (("", "there is no `ortcache` on PATH"), ("/absent", "/absent, which")):
        without = ("env", "PATH=/absent", f"{paths.DAEMON_PYTHON}={variable}")
        said = cli("run", "--summary", "--", *without, *app, f"path={path}").stderr
        assert said.split()[1] == "bypassed" and reason in said


def test_a_frozen_daemon_is_used_again_as_soon_as_it_answers(cache, app, path):
    cli("build", path, "--python", library())
    steps = (f"path={path}", f"path={path}", "wait", "answered", f"path={path}")
    daemon, pipes = psutil.Process(cache.pid()), dict.fromkeys(("stdin", "stdout", "stderr"), -1)
    command = list(map(str, (ORTCACHE, "run", "--summary", "--", *app, *steps)))
    freeze(daemon)
    with contextlib.ExitStack() as stack:
        running = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(daemon.resume)
        assert running.stdout.readline() and running.stdout.readline()
        daemon.resume()
        sessions = sessions_in(running.communicate(".")[1])
    assert ["did not answer" in said for _, said in sessions] == [True, True, False]
    assert sessions[2][0] == "hit"


def test_an_unusable_folder_is_reported_and_starts_nothing(app, starter, path, tmp_path):
    held, root = starter(), f"{path}/cache"
    said = run(*held.run, *app, f"path={path}", f"bytes={path}", env={"ORTCACHE_DIR": root}).stderr
    assert said.count(f"{paths.unusable(root)}; set ORTCACHE_DIR") == 2 and not held.count()


def test_the_log_has_each_decision_and_ignored_error(cache, app, path, tmp_path):
    env = {"ORTCACHE_LOG": str(file := tmp_path / "client.log"), "ORT_TOKEN": "hunter22"}
    cli("run", *app, f"path={path}", env=env)
    cli("build", path, "--python", library(), env={"ORT_TOKEN": "hunter22"})
    assert cli("run", *app, f"path={path}", env=env).stderr == ""
    lines = [line.split(" ", 2)[2] for line in file.read_text().splitlines()]
    assert lines[0].startswith(f'request for "{path}" under onnxruntime 1.24')
    assert (lines[1], lines[-1]) == ('ignored: "no daemon was running"', f'hit "{path}"')
    assert "hunter22" not in file.read_text()
    assert (
        "answered hit" in cli("run", *app, f"path={path}", env={**env, "ORTCACHE_LOG": "-"}).stderr
    )
