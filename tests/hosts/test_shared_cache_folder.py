"""Machines that share a home, and containers that share a volume.

The lock on the store is shared there, but the socket and the process ids are not.
"""

import contextlib
import fcntl
import os
import subprocess
import sys

import psutil
import pytest

import ortcache
from ortcache import _host
from ortcache._common import paths
from ortcache._resolvers import launch
from tests.support.graphs import observe, plain
from tests.support.harness import ORTCACHE, cli, cli_json, freeze, missing, program, run, until

ELSEWHERE = "in use by a daemon on another machine or in another container"


@contextlib.contextmanager
def locked_elsewhere(cache, written):
    with open(cache.root / "daemon.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(written, file=lock, flush=True)
        yield


@pytest.fixture
def stopped(cache):
    cli("daemon", "start")
    cache.stop()
    return cache


@pytest.mark.parametrize("wait", [None, False, True])
def test_an_app_starts_nothing_and_waits_for_nothing(stopped, path, monkeypatch, wait):
    started, pauses = [], []
    for name in ("run_briefly", "run_unwaited"):
        monkeypatch.setattr(_host, name, lambda *arguments: started.append(arguments))
    monkeypatch.setattr(launch, "sleep", pauses.append)
    with locked_elsewhere(stopped, 4242):
        session = ortcache.session(path, wait=wait)
    assert (session.ortcache.state, ELSEWHERE in session.ortcache.reason) == ("bypassed", True)
    assert observe(session) == plain(path)
    assert (started, sum(pauses) < 0.1) == ([], True)


def test_the_commands_say_so_and_the_store_is_used_again_once_it_is_free(stopped, path):
    with locked_elsewhere(stopped, 4242):
        for command in (["build", path], ["daemon", "start"], ["daemon", "run"]):
            assert ELSEWHERE in cli(*command, code=1).stderr
        assert ELSEWHERE in cli("doctor", code=1).stdout
        assert "None" not in cli("status").stdout
        daemon = cli_json("status")["daemon"]
        assert (daemon["pid"], ELSEWHERE in daemon["problems"][0]) == (None, True)
    assert ortcache.session(path, wait=True).ortcache.state == "hit"


@pytest.mark.parametrize("whose", ["a program", "the holder", "another store's daemon", "nobody"])
def test_stop_signals_no_process_that_merely_has_the_daemons_id(stopped, make_cache, whose):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            other = make_cache("other")
            ids = {"a program": bystander.pid, "the holder": os.getpid(), "nobody": -1}
            pid = ids.get(whose) or other.call("hello", protocol=1)["pid"]
            with locked_elsewhere(stopped, pid):
                assert ELSEWHERE in cli("daemon", "stop", code=1).stderr
            assert bystander.poll() is None
            assert whose in ids or other.pid() == pid
        finally:
            bystander.kill()


def test_a_daemon_in_another_container_is_asked_to_stop_and_never_signalled(cache):
    container = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    if run(*container, "true", code=None).returncode:
        missing("a process namespace needs root")
    with subprocess.Popen([*container, ORTCACHE, "daemon", "run"], stderr=subprocess.DEVNULL) as it:
        try:
            until(cache.listens)
            assert cache.pid() == launch.UNIDENTIFIED
            cli("daemon", "stop")
            assert it.wait(60) == 0
        finally:
            it.kill()


def test_a_frozen_daemon_of_this_machine_is_still_stopped(cache):
    cli("daemon", "start")
    freeze(daemon := psutil.Process(cache.pid()))
    assert f"stopped process {daemon.pid}" in cli("daemon", "stop").stdout


def test_a_folder_that_another_machine_has_claimed_is_left_to_it(cache):
    cache.root.mkdir()
    claim = cache.root / "machine-v1"
    claim.write_text(f"{os.uname().nodename}\n{cache.root}\n")
    assert paths.cache_dir() == str(cache.root)
    claim.write_text(f"another\n{cache.root}\n")
    assert paths.cache_dir() == f"{cache.root}-{os.uname().nodename}"


def test_a_default_folder_on_a_local_disk_is_not_claimed(make_cache, tmp_path):
    cache = make_cache("ortcache")
    cli("daemon", "start", env=cache.env | {"XDG_CACHE_HOME": str(tmp_path)})
    assert not (cache.root / "machine-v1").exists()


APP = "import sys, ortcache; print(ortcache.session(sys.argv[1]).ortcache.reason or 'hit')"


def test_each_machine_that_shares_a_home_gets_hits(tmp_path, path):
    """Two FUSE mounts of one folder share its locks but not its sockets, as NFS clients do."""
    if not os.access("/dev/fuse", os.W_OK) or run("unshare", "-u", "true", code=None).returncode:
        pytest.skip("FUSE mounts and host names need root")

    def on(machine, *command):
        named = ("unshare", "-u", "sh", "-c", f'hostname {machine} && exec "$@"', "sh")
        env = {"ORTCACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / machine)}
        return run(*named, *command, env=env).stdout

    (home := tmp_path / "home").mkdir()
    with contextlib.ExitStack() as cleanup:
        for machine in ("one", "two"):
            (mount := tmp_path / machine).mkdir()
            run(program("bindfs"), "--enable-lock-forwarding", "--multithreaded", home, mount)
            cleanup.callback(run, "umount", "--lazy", mount)
            cleanup.callback(on, machine, ORTCACHE, "daemon", "stop")
            on(machine, ORTCACHE, "build", path)
        assert sorted(os.listdir(home)) == ["ortcache", "ortcache-two"]
        for machine in ("one", "two"):
            assert on(machine, sys.executable, "-c", APP, path) == "hit\n"
        on("two", ORTCACHE, "daemon", "stop")
        assert "running for" in on("one", ORTCACHE, "status")
        assert on("two", sys.executable, "-c", APP, path) == "hit\n"
