"""Checks every session's result while models are rewritten, gc runs and processes are killed.

Python and native apps load models by path and as bytes, with and without a daemon, from a store
whose cap is too small for all artifacts. Each version of a model gives a different output, so a
result shows which content was served. Once the disturbances have stopped, every kind of session
must hit, and nothing may be left over.

The choices are seeded, but their interleaving depends on the machine. `make soak` runs the long
version.
"""

import contextlib
import json
import mmap
import os
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import Unreachable
from ortcache._resolvers import connection
from ortcache.cli import control
from tests.support import graphs, native
from tests.support.graphs import dense, external, node, rand, save, tensor, value
from tests.support.harness import LONG, ORTCACHE, PATIENCE, ROOT, cli, cli_json, until
from tests.support.releases import python_of
from tests.support.systems import WINDOWS

SESSIONS, KILLS = (250_000, 220) if LONG else (500, 8)
# The long run requires this many hits of each kind of session.
MIN_HITS = 100
VERSIONS = 5
RELEASES = ("1.24", "newest")
# The store can hold most of the artifacts and copies, but not all.
MAX_STORE_BYTES = 1_300_000
# Few sessions wait, since an app that waits for a build creates no sessions meanwhile.
WAITS = (False, None) * 9 + (0.2, True)
WRITE_METHODS = ("in place", "mtime restored", "mmap", "rename", "symlink", "truncate")
# The weight that all fine-tunes have in common. It is large enough to be stored as a shared tensor,
# and its values are small integers, so that every output is exact.
BASE = np.random.default_rng(0).integers(1, 4, (32, 2048)).astype(np.float32)

KINDS = ["file", "fine-tune", "bytes", "no daemon"]
if host.HAS_NATIVE_LIBRARY:
    KINDS += ["native file", "native fine-tune", "native bytes"]


def small(number):
    """Return a model, and the value that each element of its output has for an input of ones."""
    return dense(np.full((32, 64), number, np.float32)), 32 * number


def with_table(number):
    """Like ``small``, with a large tensor that all versions share and that does not affect "y"."""
    made, output = small(number)
    made.graph.initializer.append(tensor("table", rand(0, 2048, 32)))
    made.graph.node.extend([node("ArgMax", ["x"], ["i"]), node("Gather", ["table", "i"], ["z"])])
    made.graph.output.append(value("z", None))
    return made, output


def fine_tune(number):
    """Like ``small``, but the output depends on both the shared base and the version's own head."""
    head = np.full(2048, number + 1, np.float32)
    nodes = [node("MatMul", ["x", "base"], ["hidden"]), node("MatMul", ["hidden", "head"], ["y"])]
    made = graphs.model(nodes, [tensor("base", BASE), tensor("head", head)])
    return made, BASE.sum() * (number + 1)


class ChangingModel:
    """A model that the writer keeps replacing with one of its versions, and apps load by path."""

    source = "path"

    def __init__(self, folder, make, *, kind="file", has_data_file=False):
        self.kind, self.path, self._has_data_file = kind, folder / "model.onnx", has_data_file
        self._target = folder / "model.data" if has_data_file else self.path
        self._versions = []
        for number in range(VERSIONS):
            made, output = make(number)
            save(external(made) if has_data_file else made, self.path)
            self._versions.append((self._target.read_bytes(), float(output)))
        # The output of each version that has been written, including a write that is under way.
        self.outputs = [float(output)]
        self.finished_writes = 0

    def replace(self, rng):
        data, output = rng.choice(self._versions)
        self.outputs.append(output)
        # On Windows an app's own plain load keeps writers out for a moment.
        host.retry_if_locked(self._write, data, rng.choice(WRITE_METHODS))
        self.finished_writes += 1

    def _write(self, data, method):
        target, fresh = self._target, self._target.with_name("fresh.tmp")
        if method == "symlink" and not WINDOWS:
            blob = target.with_name(f"{len(self.outputs)}.blob")
            blob.write_bytes(data)
            fresh.symlink_to(blob.name)
            fresh.replace(target)
        elif method == "rename":
            fresh.write_bytes(data)
            fresh.replace(target)
        # ORT maps a data file, so truncating one would kill even a plain session with SIGBUS.
        elif method == "truncate" and not self._has_data_file:
            target.write_bytes(data)
        else:
            before = target.stat()
            with target.open("r+b") as file:
                if method == "mmap":
                    with mmap.mmap(file.fileno(), 0) as mapped:
                        mapped[:] = data
                else:
                    file.write(data)
            if method == "mtime restored":
                os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


class BytesModel:
    """A model that apps read and pass as bytes. Its file never changes, so one result is right."""

    kind = source = "bytes"
    finished_writes = 0

    def __init__(self, folder, make, number):
        made, output = make(number)
        self.path = save(made, folder / f"{make.__name__}-{number}.onnx")
        self.outputs = [float(output)]


class App:
    """A running ``soak_app.py`` or ``soak_app.c``."""

    def __init__(self, name, process, report):
        self.name, self._process, self._report = name, process, report

    def check(self, model, wait=None):
        """Create a session and check its result.

        Return its state, or "torn" if a plain load read the file in the middle of a write.
        """
        first = model.finished_writes
        print(model.source, json.dumps(wait), model.path, file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        allowed = model.outputs[first:]
        assert line, f"the app {self.name} exited with {self._process.wait()} on {model.path}"
        reply = json.loads(line)
        if self._report:
            reply["state"] = self._take_reported_state()
        details = (self.name, model.path, reply, allowed)
        if "error" in reply:
            assert "ONNXRuntimeError" in reply["error"], details
        else:
            least, greatest = reply["range"]
            if least == greatest and least in allowed:
                return reply["state"]
            assert reply["state"] != "hit", details
            # A mixture of the weights of several versions gives an output between theirs.
            assert min(allowed) <= least <= greatest <= max(allowed), details
        assert len(allowed) > 1, f"only a model that is being written may be torn: {details}"
        return "torn"

    def _take_reported_state(self):
        lines = self._report.read_text().splitlines()
        os.truncate(self._report, 0)
        return json.loads(lines[-1])["state"] if lines else None


class Soak:
    """The activities that run at the same time, each in its own thread, and what they count."""

    def __init__(self, cache, folder, *, changing, as_bytes, pace):
        self.cache, self.folder, self.pace = cache, folder, pace
        self.changing, self.as_bytes = changing, as_bytes
        self.stop = threading.Event()
        self.kills = []
        self.slowest = 0.0
        self._lock = threading.Lock()
        self._sessions = Counter()  # by app, kind and state
        self.commands = {
            release: [python_of(release), ROOT / "tests/support/soak_app.py"]
            for release in RELEASES
        }
        if host.HAS_NATIVE_LIBRARY:
            program = native.compile_c(folder / "soak_app", ROOT / "tests/support/soak_app.c")
            self.commands["native"] = [program, native.library(f"onnxruntime-{RELEASES[0]}")]

    @contextlib.contextmanager
    def start_app(self, name):
        env, report = dict(os.environ), None
        if name == "native":  # its states come from the report that `run --summary` would read
            report = self.folder / f"report-{threading.get_ident()}"
            report.touch()
            env[paths.REPORT] = str(report)
        command, pipe = [ORTCACHE, "run", "--", *self.commands[name]], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as process:
            assert process.stdout.readline() == "ready\n"
            yield App(name, process, report)

    def session(self, app, model, wait=None):
        """Check one session, and return its kind and state."""
        # Only Python apps read the ready records, and a session that waits starts a daemon.
        may_use_record = app.name != "native" and not wait and not self.cache.listens()
        state = app.check(model, wait)
        if may_use_record and not self.cache.listens():
            return "no daemon", state
        return f"native {model.kind}" if app.name == "native" else model.kind, state

    def count(self, *, app=None, kind=None, state=None):
        with self._lock:
            return sum(
                number
                for (its_app, its_kind, its_state), number in self._sessions.items()
                if app in (None, its_app) and kind in (None, its_kind)
                if state in (None, its_state)
            )

    def writes(self):
        return sum(model.finished_writes for model in self.changing)

    def has_done_enough(self):
        return (
            self.count() >= SESSIONS
            and len(self.kills) >= KILLS
            and all(self.count(kind=kind) for kind in KINDS)
            and all(self.count(app=app, state="hit") > self.count(app=app) / 5 for app in RELEASES)
        )

    def print_summary(self):
        print(f"\n{'kind':<18}{'sessions':>10}{'hits':>10}{'torn':>10}")
        for kind in (*KINDS, None):
            counts = (self.count(kind=kind, state=state) for state in (None, "hit", "torn"))
            print(f"{kind or 'all':<18}" + "".join(f"{count:>10,}" for count in counts))
        print(f"{self.writes():,} writes, {len(self.kills):,} kills {dict(Counter(self.kills))}")
        print(f"the slowest session took {self.slowest:.1f} s")

    def write_models(self, rng):
        while not self.stop.wait(rng.expovariate(8)):
            rng.choice(self.changing).replace(rng)

    def create_sessions(self, name, rng):
        with self.start_app(name) as app:
            while not self.stop.wait(0.001):
                self._random_session(app, rng, wait=rng.choice(WAITS))

    def start_apps_without_daemon(self, rng):
        """Stop the daemon before a new app's first session, and go on until a daemon is back."""
        while not self.stop.wait(self.pace * rng.uniform(5, 25 if LONG else 8)):
            with self.start_app(rng.choice(RELEASES)) as app:
                control.stop()
                while not (self.stop.wait(0.001) or self.cache.listens()):
                    self._random_session(app, rng, wait=None)

    def collect_garbage(self, rng):
        while not self.stop.wait(self.pace * rng.uniform(2, 6)):
            with contextlib.suppress(Unreachable):
                connection.call("gc", {"max_size": rng.choice((0, 80_000, 1_000_000))})

    def kill_processes(self, rng):
        while not self.stop.wait(self.pace * rng.uniform(0.3, 2.5)):
            with contextlib.suppress(psutil.Error, IndexError):
                victim = rng.choice(self.cache.processes())
                role = "daemon" if "ortcache.daemon" in victim.cmdline() else "worker"
                victim.kill()
                self.kills.append(role)

    def _random_session(self, app, rng, wait):
        model = rng.choice(self.as_bytes if rng.random() < 0.2 else self.changing)
        started = time.monotonic()
        kind, state = self.session(app, model, wait)
        with self._lock:
            self._sessions[app.name, kind, state] += 1
            self.slowest = max(self.slowest, time.monotonic() - started)


def configure(cache, *, max_size):
    cache.configure(f"[store]\nmax_size = {max_size}\n[build]\nmin_saving = 0")


def run_activities(soak):
    activities = [
        soak.write_models,
        soak.collect_garbage,
        soak.kill_processes,
        soak.start_apps_without_daemon,
        *(partial(soak.create_sessions, name) for name in [*soak.commands, *RELEASES]),
    ]
    with ThreadPoolExecutor(len(activities)) as pool:
        running = [pool.submit(one, random.Random(seed)) for seed, one in enumerate(activities)]
        try:
            until(
                lambda: soak.has_done_enough() or any(future.done() for future in running),
                seconds=3600 if LONG else 2 * PATIENCE * soak.pace,
            )
        finally:
            soak.stop.set()
            soak.print_summary()
        for future in running:
            future.result(timeout=PATIENCE)


def check_every_kind_hits(soak):
    """With nothing to disturb it, each kind of session must hit, on however slow a machine."""
    models = [*soak.changing, *soak.as_bytes]
    # From here on nothing may be evicted. gc deletes the copies of bytes that already were, since
    # a session whose copy goes just as it has found it gets a plain load.
    configure(soak.cache, max_size=10 * MAX_STORE_BYTES)
    cli("gc")
    for release in RELEASES:
        # This also retries the builds that have failed because their workers were killed.
        cli("build", *(model.path for model in models), "--python", python_of(release))
        with soak.start_app(release) as app:
            for model in models:
                assert app.check(model, wait=True) == "hit"
    if "native" in soak.commands:
        with soak.start_app("native") as app:
            for model in models:
                until(lambda model=model: app.check(model) == "hit")

    # This is repeated if the daemon that the session starts is up before the test has looked.
    def hits_without_daemon(app, model):
        assert app.check(model, wait=True) == "hit"
        soak.cache.stop()
        return soak.session(app, model) == ("no daemon", "hit")

    with soak.start_app("newest") as app:
        until(partial(hits_without_daemon, app, soak.changing[-1]))


def check_nothing_is_left_over(cache):
    cli("verify")
    until(lambda: not cache.workers() and not cache.staged())
    assert len(cache.processes()) == 1
    assert len(cache.folders()) == cache.status()["store"]["artifacts"]
    pooled_graphs = len(list(cache.root.glob("tensors-v1/*.onnx")))
    assert pooled_graphs == sum(not list(folder.glob("*.onnx")) for folder in cache.folders())


def test_soak(cache, models, tmp_path):
    configure(cache, max_size=MAX_STORE_BYTES)
    changing = []
    for root in (models, tmp_path / "unwatched"):
        changing += [
            ChangingModel(root / "inline", with_table),
            ChangingModel(root / "external", small, has_data_file=True),
            ChangingModel(root / "fine-tune", fine_tune, kind="fine-tune"),
        ]
    as_bytes = [BytesModel(tmp_path / "bytes", small, number) for number in range(3)]
    as_bytes.append(BytesModel(tmp_path / "bytes", fine_tune, 0))
    cli("watch", models)
    # Kills and gc are paced by the time of a build. Otherwise none would end on a slow machine.
    started = time.monotonic()
    cli("build", changing[-1].path, "--python", python_of(RELEASES[0]))
    pace = max(1, time.monotonic() - started)
    second = cli_json("build", as_bytes[-1].path, "--python", python_of(RELEASES[0]))
    assert second["bytes"] - second["own_bytes"] >= BASE.nbytes, "fine-tunes share their base"
    soak = Soak(cache, tmp_path, changing=changing, as_bytes=as_bytes, pace=pace)

    run_activities(soak)

    assert soak.slowest < PATIENCE
    if LONG:  # the short run has too few sessions for these to be certain
        for kind in KINDS:
            assert soak.count(kind=kind, state="hit") >= MIN_HITS, kind
        for app in soak.commands:
            assert soak.count(app=app, state="torn") <= 2 + soak.writes() / 50, app
    check_every_kind_hits(soak)
    check_nothing_is_left_over(cache)
