"""The pipe, the daemon, its workers, and `run`."""

import contextlib
import json
import os
import subprocess
import sys
import winreg

import psutil
import pytest

import ortcache
from ortcache import host
from ortcache._common import paths
from ortcache._host.windows import api, pipes, security, spawn
from ortcache.daemon.crashes import judge
from ortcache.host.windows import switchboard
from tests.support.graphs import observe, plain
from tests.support.harness import ORTCACHE, Client, app, cli, freeze, run, until
from tests.support.systems import WINE

WORDS = ["", "a b", 'say "x"', "end\\", 'a\\\\"b c\\', "猫", "&|<>^", "%PATH%", "*"]
ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


def test_the_pipe_is_its_owners_alone(cache, monkeypatch):
    cli("daemon", "start")
    assert cache.status()["daemon"]["socket"].startswith("\\\\.\\pipe\\")
    with cache.connect() as client:
        assert security._rights(client.channel.handle) == (host.user_id(), 0)
    assert host.is_private(str(cache.root))
    modes, create = [], api.kernel.CreateNamedPipeW
    monkeypatch.setattr(
        api.kernel, "CreateNamedPipeW", lambda *a: modes.append(a[2]) or create(*a), False
    )
    api.kernel.CloseHandle(pipes.create(pipes.PREFIX + os.urandom(8).hex()))
    assert modes[0] & 8, "remote clients are refused"


def test_a_pipe_that_is_open_to_others_is_used_by_neither_end(cache, path):
    name, descriptor = paths.socket_path(str(cache.root)), api.WORD()
    convert = api.advapi.ConvertStringSecurityDescriptorToSecurityDescriptorW
    convert("D:(A;;FA;;;WD)", 1, security.byref(descriptor), None)
    everybody = security.byref(security._Attributes(24, descriptor.value, 0))
    with api.Handle(api.kernel.CreateNamedPipeW(name, 3, 0, 255, 4096, 4096, 0, everybody)):
        assert "served by another user" in ortcache.session(path, wait=True).ortcache.reason
        assert "another user" in cli("daemon", "run", code=1).stderr


def test_a_daemon_with_an_administrators_rights_makes_way(tmp_path, monkeypatch):
    stopped, board = [], switchboard.Switchboard(host.socket_path(str(tmp_path)), bool)
    monkeypatch.setattr(security, "own_identity", lambda: ("user", True))
    monkeypatch.setattr(switchboard.service, "ask_to_stop", stopped.append)
    board._is_open = True
    for is_elevated in (True, False):
        monkeypatch.setattr(security, "client_identity", lambda _, it=is_elevated: ("user", it))
        assert board._accepts(pipes.Channel(0)) == is_elevated
        assert board.is_reachable() == is_elevated
    assert stopped == [os.getpid()]


def test_a_frozen_daemon_costs_one_deadline_also_with_no_instance_left(cache, path):
    cli("daemon", "start")
    name = paths.socket_path(str(cache.root))
    freeze(daemon := psutil.Process(cache.pid()))
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.resume)
        with pytest.raises(TimeoutError):
            for _ in range(100):
                stack.callback(os.close, host.connect(name, 0.05))
        session = ortcache.session(path, wait=True)
        assert ("did not answer" in session.ortcache.reason, observe(session)) == (
            True,
            plain(path),
        )
    until(lambda: ortcache.lookup(path).state != "bypassed")
    Client(name).close()


def test_the_daemon_outlives_its_app_and_its_workers_do_not_outlive_it(cache, path, gate):
    code = """import os, sys, ortcache
from ortcache._host.windows import api
from ortcache.host.windows import jobs
job = jobs.create(jobs.KILL_ON_CLOSE | 0x800)  # as a terminal's, it may be left on request
api.kernel.AssignProcessToJobObject(job, api.kernel.GetCurrentProcess())
ortcache.lookup(sys.argv[1])"""
    run(sys.executable, "-c", code, path, cwd=path.parent)
    worker, daemon = psutil.Process(gate.await_arrival()), psutil.Process(cache.pid())
    assert (worker.nice(), daemon.nice()) == (spawn.BELOW_NORMAL, spawn.NORMAL)
    assert daemon.cwd().lower() == os.environ["SYSTEMROOT"].lower()
    window = f"""import ctypes
kernel = ctypes.windll.kernel32
kernel.FreeConsole(), kernel.AttachConsole({daemon.pid})
print(ctypes.windll.user32.IsWindowVisible(kernel.GetConsoleWindow()))"""
    assert app(sys.executable, window) == 0
    cache.call(
        "lookup",
        path=str(path),
        ask=ortcache._ort.describing.describe(None, None, None, {}),
        wait=0.1,
    )
    assert worker.nice() == spawn.NORMAL
    worker.suspend()
    daemon.kill()
    until(lambda: not cache.processes())


@pytest.mark.parametrize("flags", [[], ["--summary"]])
def test_run_keeps_the_arguments_the_exit_code_and_ctrl_c(cache, flags):
    def under_run(*command, **how):
        return cli("run", *flags, "--", *command, **how)

    assert json.loads(under_run(sys.executable, "-c", ECHO, *WORDS).stdout) == WORDS
    under_run(sys.executable, "-c", "import os; os._exit(-1073741819)", code=0xC0000005)
    assert "put `python` before it" in under_run(__file__, code=126).stderr
    assert "cannot be run" in under_run("no-such-program", code=127).stderr
    code = """import ctypes, sys, time
try:
    ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0), time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.5), sys.exit(7)"""
    under_run(sys.executable, "-c", code, code=7, creationflags=subprocess.CREATE_NO_WINDOW)


def test_run_finds_a_program_as_a_shell_does(cache, tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    (tmp_path / "python.cmd").write_text(f'@"{sys.executable}" "{tmp_path}\\echo.py" ours %*\n')
    env = {"PATH": f"{tmp_path};{os.environ['PATH']}"}
    assert json.loads(cli("run", "python", "a b", "x&y", env=env).stdout) == ["ours", "a b", "x&y"]


def test_a_killed_run_takes_its_command_along(cache):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    with subprocess.Popen(
        [ORTCACHE, "run", sys.executable, "-c", code], stdout=subprocess.PIPE
    ) as running:
        command = psutil.Process(int(running.stdout.readline()))
        running.kill()
    until(lambda: not command.is_running())


@pytest.mark.parametrize(
    ("code", "kind"), [(0xC0000005, "app crashed"), (0xC000013A, None), (0, None), (1, "app died")]
)
def test_what_an_exit_code_means(code, kind):
    assert (judge(code) or [None])[0] == kind


def test_an_app_that_crashes_on_an_artifact_is_spared_it(cache, path):
    cli("build", path)
    code = """import os, sys, ortcache
ortcache._ort.loader.Loader._load = lambda *_: os._exit(-1073741819)
ortcache.session(sys.argv[1])"""
    run(sys.executable, "-c", code, path, code=0xC0000005)
    assert "an app was ended by an access violation" in ortcache.lookup(path).reason


@pytest.mark.skipif(not WINE, reason="it would change the user's own log-on")
def test_the_daemon_starts_at_log_on(cache):
    def command():
        key = "Software\\Microsoft\\Windows\\CurrentVersion\\Run"
        with (
            contextlib.suppress(FileNotFoundError),
            winreg.OpenKey(winreg.HKEY_CURRENT_USER, key) as opened,
        ):
            return winreg.QueryValueEx(opened, "ortcache")[0]

    try:
        assert "enabled and running" in cli("daemon", "install").stdout
        assert cache.pid()
        cache.stop()
        bare = {name: value for name, value in os.environ.items() if "ORTCACHE" not in name}
        subprocess.run(command(), env=bare, check=True)
        assert cache.pid()
    finally:
        cli("daemon", "uninstall")
    assert (command(), cache.pid()) == (None, None)
