"""The main job works under a Python that lacks functions, and in a sandbox that denies calls."""

import errno
import json
import sys

import pytest

from ortcache import host
from ortcache.workers.process import failure_of
from tests.support import sandbox
from tests.support.graphs import external, layers, save
from tests.support.harness import ORTCACHE, cli, cli_json, run

APP = """import os, sys, numpy as np, onnxruntime as ort, ortcache
cached = ortcache.session(sys.argv[1], wait=True)
assert cached.ortcache.state == "hit", cached.ortcache.reason
os.environ["ORTCACHE_DISABLE"] = "1"
plain = ort.InferenceSession(sys.argv[1])
feed = {i.name: np.ones([2, i.shape[-1]], "f") for i in plain.get_inputs()}
assert cached.run(None, feed)[0].tobytes() == plain.run(None, feed)[0].tobytes()"""

WITHOUT_FUNCTIONS = """import fcntl, os, posix, signal, _signal
for name in '''copy_file_range memfd_create pidfd_open pidfd_send_signal preadv sendfile splice
        posix_fadvise posix_fallocate sched_getaffinity sched_setaffinity sched_getscheduler
        sched_setscheduler getpriority setpriority F_SETLEASE F_SETSIG'''.split():
    for module in (fcntl, os, posix, signal, _signal):
        vars(module).pop(name, None)
"""
# As where Python was built without libffi. The app may have another Python.
WITHOUT_CTYPES = """import sys
if any(word.startswith("ortcache.") for word in sys.orig_argv):
    sys.modules["_ctypes"] = None
"""


def check_main_job(cache, models, tmp_path, *launcher):
    path = save(external(layers(0)), models / "model.onnx")
    run(*launcher, ORTCACHE, "watch", models)
    cache.await_build(path, 1)
    save(external(layers(1)), path)
    run(*launcher, sys.executable, "-c", APP, path)
    said = run(*launcher, ORTCACHE, "run", "--summary", "--", sys.executable, "-c", APP, path)
    assert "ortcache: hit" in said.stderr
    run(*launcher, ORTCACHE, "export", tmp_path / "bundle", path)
    assert json.loads(run(*launcher, ORTCACHE, "status", "--json").stdout)["counters"]["hits"] >= 1
    run(*launcher, ORTCACHE, "doctor")
    run(*launcher, ORTCACHE, "daemon", "stop")
    assert "ERROR" not in (cache.root / "daemon.log").read_text()
    run(*launcher, sys.executable, "-c", APP, path, env={"ORTCACHE_BUNDLE": f"{tmp_path}/bundle"})
    assert cache.pid() is None


@pytest.mark.parametrize("code", [WITHOUT_FUNCTIONS, WITHOUT_CTYPES], ids=["functions", "ctypes"])
def test_a_python_that_was_built_without(cache, models, tmp_path, customize, code):
    customize(code)
    check_main_job(cache, models, tmp_path)


@pytest.mark.parametrize("answer", [errno.EPERM, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_sandbox_that_denies_every_optional_call(cache, models, tmp_path, answer):
    launcher = (sys.executable, sandbox.__file__, answer, ",".join(sandbox.OPTIONAL_CALLS))
    denied = run(*launcher, sys.executable, "-c", "import os; os.getpriority(0, 0)", code=1)
    assert f"[Errno {answer}]" in denied.stderr
    check_main_job(cache, models, tmp_path, *launcher)


BROKEN_WORKER = """import shutil, sys
def broken(*arguments):
    raise {}
if "ortcache.workers.files" in sys.orig_argv:
    shutil.copyfileobj = broken
"""


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ("AttributeError('no such call')", "an internal error in ortcache: AttributeError"),
        ("PermissionError(1, 'Operation not permitted')", "the system refused an operation"),
    ],
)
def test_when_nothing_can_be_built_build_and_doctor_give_the_cause(
    cache, path, customize, error, said
):
    customize(BROKEN_WORKER.format(error))
    problem = cli("build", path, code=1).stderr
    assert (said in problem, "disk" in problem.replace(str(path), "")) == (True, False)

    def errors(**env):
        findings = cli_json("doctor", code=1, env=env)["findings"]
        return [one["check"] for one in findings if one["level"] == "error" and said in one["text"]]

    assert errors() == ["daemon", "build"]
    # Only the running daemon is broken, as when an app in a sandbox has started it.
    assert errors(PYTHONPATH="") == ["daemon"]


def test_a_cache_folder_whose_name_is_not_utf8_is_refused(tmp_path, path):
    env = {"ORTCACHE_DIR": f"{tmp_path}/caf\udce9"}
    assert "is not UTF-8" in cli("build", path, code=1, env=env).stderr


def test_doctor_leaves_the_store_as_it_was(cache, path):
    assert "a tiny model was built" in cli("doctor").stdout
    assert not cache.root.exists()
    cli("build", path)
    before = cache.status()["counters"]
    assert "a tiny model was built" in cli("doctor").stdout
    assert (cache.status()["counters"], len(cache.folders()), cache.staged()) == (before, 1, [])
    assert not list(cache.root.glob("doctor-*"))


@pytest.mark.parametrize(
    ("file", "said"), [("thesis.tex", "holds other files"), ("staging-v1", "is not a folder")]
)
def test_doctor_finds_a_folder_in_which_no_daemon_could_build(cache, file, said):
    cache.root.mkdir(0o755 if file == "thesis.tex" else 0o700)
    for name in (file, "daemon.lock"):
        (cache.root / name).touch()
    assert said in cli("doctor", code=1).stdout


def test_doctor_tests_with_the_users_limits(cache):
    cache.configure("store.max_size = 100")
    assert "exceeds store.max_size" in cli("doctor", code=1).stdout


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "disk"),
        (OSError(errno.EIO, "Input/output error"), "disk"),
        (OSError(errno.EMFILE, "Too many open files"), "memory"),
        (MemoryError(), "memory"),
        (RuntimeError("can't start new thread"), "memory"),
        (OSError(errno.ENOSYS, "Function not implemented"), "internal"),
        (OSError(errno.EEXIST, "File exists"), "internal"),
        (KeyError("name"), "internal"),
    ],
)
def test_only_an_error_of_the_disk_is_blamed_on_it(error, kind):
    assert failure_of(error).kind == kind


def test_a_shortage_of_descriptors_does_not_change_the_key():
    code = """import errno, os, resource
from ortcache import host
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
try:
    print(host.cpu_features())
except OSError as error:
    print(errno.errorcode[error.errno])"""
    assert run(sys.executable, "-c", code).stdout == "EMFILE\n"


def test_sending_to_a_worker_that_does_not_read_ends():
    child = host.start_child(["sleep", "600"], {}, is_low=False)
    try:
        child.send(bytes(1 << 20), 0.1)
        assert child.exit_code() is None
    finally:
        child.close(10)


def test_an_app_whose_locks_are_denied_hits_and_leaks_nothing(cache, path):
    cli("build", path)
    code = """import fcntl, os, sys, ortcache
def denied(*arguments):
    raise OSError(37, "No locks available")
fcntl.lockf = denied
counts = set()
for _ in range(3):
    assert ortcache.session(sys.argv[1]).ortcache.state == "hit"
    counts.add(len(os.listdir("/proc/self/fd")))
assert len(counts) == 1, counts"""
    run(sys.executable, "-c", code, path)
