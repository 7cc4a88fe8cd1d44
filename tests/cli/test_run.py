"""`run` with its flags, what its command inherits, and `env`."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import systems
from tests.support.graphs import save, slow
from tests.support.harness import ORTCACHE, cli, cli_json, run, until
from tests.support.native import same_as_under_env

# `run` either replaces itself with the command, or stays as its parent.
BOTH_WAYS = pytest.mark.parametrize("flags", [(), ("--summary",)], ids=["exec", "parent"])
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc and GNU env")
APP = (
    sys.executable,
    "-c",
    "import sys, onnxruntime as o; [o.InferenceSession(p) for p in sys.argv[1:]]",
)


def test_wait_summary_and_require_hit(cache, models, path):
    heavy = save(slow(0), models / "slow.onnx")
    missed = cli("run", "--wait", "--require-hit", "--", *APP, heavy, path, code=1).stderr
    assert ("building" in missed, "1 of 2 sessions missed" in missed) == (True, True)
    assert missed.endswith("hint: first run the app with `ortcache run --wait`\n")
    assert (cache.counter("builds"), cache.state(heavy)) == (1, "ready")
    assert cli("run", "--require-hit", "--", *APP, heavy).stderr == ""
    hit, small = cli("run", "--summary", *APP, heavy, path).stderr.splitlines()
    _, state, shown, *_, last = hit.split()
    assert (state, os.path.expanduser(shown), last) == ("hit", str(heavy), "saved")
    assert (small.split()[1], "build.min_saving" in small) == ("bypassed", True)


def test_a_session_that_waited_for_its_build_is_no_hit(cache, path):
    code = "import sys, onnxruntime as o; o.InferenceSession(sys.argv[1], wait=True)"
    command = ("run", "--require-hit", "--", sys.executable, "-c", code, path)
    assert "waited for the build" in cli(*command, code=1).stderr
    cli(*command)
    assert (cli_json("ls")["hits"], cache.counter("hits")) == (1, 1)


@pytest.mark.parametrize("send", ["kill", "killpg"])
@systems.signals
def test_a_signal_arrives_once_and_a_stop_is_shared(cache, send):
    code = """import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN, signal.SIGRTMIN + 1])
os.kill(os.getpid(), signal.SIGTSTP)
print(flush=True)
count = 0
while signal.sigwait([signal.SIGRTMIN, signal.SIGRTMIN + 1]) == signal.SIGRTMIN:
    count += 1
raise SystemExit(10 + count)"""
    command = [ORTCACHE, "run", "--summary", "--", sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as running:
        until(lambda: psutil.Process(running.pid).status() == "stopped")
        getattr(os, send)(running.pid, signal.SIGCONT)
        running.stdout.readline()
        getattr(os, send)(
            running.pid, signal.SIGRTMIN
        )  # these queue, so that none can hide in another
        running.send_signal(signal.SIGRTMIN + 1)
        assert running.wait(30) == 11


@systems.shell
def test_no_session_and_the_commands_own_failure(cache):
    assert "no session was seen" in cli("run", "--summary", "--", "true").stderr
    assert "no session" in cli("run", "--require-hit", "--", "true", code=1).stderr
    cli("run", "--require-hit", "--", "sh", "-c", "exit 7", code=7)
    for closed in (">&-", "2>&-"):
        assert run("sh", "-c", f'"$0" run --summary -- true {closed}', ORTCACHE).stdout == ""
    for flags in ([], ["--summary"]):
        assert "cannot be run" in cli("run", *flags, "--", "no-such-program", code=127).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, 9])
@systems.signals
def test_signals_reach_the_command_and_end_run_in_the_same_way(cache, number):
    command = [ORTCACHE, "run", "--summary", "--", "sh", "-c", "echo $$; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as running:
        child = psutil.Process(int(running.stdout.readline()))
        until(lambda: child.name() == "sleep")
        running.send_signal(number)
        assert running.wait(30) == -number
    until(lambda: not child.is_running() or child.status() == "zombie")


@systems.shell
def test_a_plain_run_imports_next_to_nothing(cache):
    def imported(*arguments):
        lines = run(sys.executable, "-X", "importtime", *arguments).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    added = imported(ORTCACHE, "run", "--", "true") - imported("-c", "import re, warnings")
    assert {name for name in added if not name.startswith("ortcache")} <= {"__future__", "_socket"}
    assert "ortcache._common.protocol" not in added


@systems.shell
def test_env_does_what_run_does(cache, path):
    cli("build", path)
    check = "import sys, onnxruntime as o; print(o.InferenceSession(sys.argv[1]).ortcache.state)"
    script = 'for _ in 1 2; do eval "$("$0" env)"; done; echo "$PYTHONPATH"; "$@"'
    env = {"PYTHONPATH": "it's mine"}
    shown = run("sh", "-c", script, ORTCACHE, sys.executable, "-c", check, path, env=env).stdout
    search, state = shown.splitlines()
    assert (search.split(os.pathsep)[1:], state) == (["it's mine"], "hit")


@BOTH_WAYS
@LINUX
def test_the_command_keeps_the_locale_that_it_was_given(cache, flags):
    unset = ("env", *(f"-u{name}" for name in os.environ if name.startswith(("LC_", "LANG"))))
    for given in ([], ["LC_CTYPE="], ["LC_CTYPE=C"], ["LC_CTYPE=C.UTF-8"], ["LANG=absent"]):
        same_as_under_env("printenv", "LC_CTYPE", before=(*unset, *given), flags=flags)


@BOTH_WAYS
@LINUX
def test_the_command_inherits_signals_and_descriptors(cache, flags):
    signals = ("env", "--ignore-signal=HUP,INT,CHLD", "--block-signal=USR1,TERM")
    status = ("grep", "-E", "^(Name|Umask|Sig(Blk|Ign))", "/proc/self/status")
    assert same_as_under_env(*status, before=signals, flags=flags).stdout.count("\n") == 4
    descriptors = ("sh", "-c", 'exec "$@" 7</dev/null <&-', "sh")
    assert "7" in same_as_under_env("ls", "/proc/self/fd", before=descriptors, flags=flags).stdout


@BOTH_WAYS
@systems.shell
def test_commands_are_found_and_refused_as_by_env(cache, tmp_path, flags):
    for name, text, mode in (
        ("first/bare", "echo not executable", 0o644),
        ("second/bare", 'echo "$0" "$@"; exit 3', 0o755),
        ("first/data", "", 0o644),
        ("first/orphan", "#!/no/such/interpreter\n", 0o755),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)
    how = {"env": {"PATH": f"{tmp_path}/first:second:/usr/bin:/bin"}, "cwd": tmp_path}
    for name in ("bare", "./second/bare"):
        assert same_as_under_env(name, "a b", flags=flags, **how).returncode == 3
    refused = {"data": 126, "./first": 126, "first/data/below": 126}
    for name, code in (refused | {"orphan": 127, "absent": 127, "": 127}).items():
        run("env", name, code=code, **how)
        assert "cannot be run" in cli("run", *flags, "--", name, code=code, **how).stderr
    for broken in ("2>&-", "2</dev/null"):
        script = f'exec "$@" absent {broken}'
        assert run("sh", "-c", script, "sh", ORTCACHE, "run", *flags, code=127).stdout == ""
