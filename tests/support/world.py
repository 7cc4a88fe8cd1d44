"""The daemon's real core in a world of fakes: a clock, a disk and workers that the test controls.

No thread runs. A task that the core starts stays in ``World.running`` until the test runs it, and
its outcome stays in ``World.finished`` until the test delivers it, so any order can be tested.
"""

import math
import os
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from ortcache.compiler.ask import Ask, Provider, Runtime, short_id
from ortcache.compiler.builder import Built
from ortcache.compiler.plan import make_plan
from ortcache.compiler.targets import Target
from ortcache.config.names import BUILT_IN
from ortcache.config.settings import Settings, Store
from ortcache.daemon.core import Core, Outside
from ortcache.daemon.engine import Lookup, Wait
from ortcache.daemon.reading import Reading
from ortcache.store.disk import Survey
from ortcache.store.index import Index
from ortcache.store.markers import Marker
from ortcache.store.records import (
    TRIED,
    Artifact,
    Document,
    Measurement,
    Model,
    StoredFile,
    graph_file,
)
from ortcache.workers.process import WorkerError

ARTIFACT_BYTES = 100
PYTHON = "/"
STORE, COPIES = "/store/", f"{os.sep}bytes-v1{os.sep}"
# A configuration whose provider can be lent a cache folder.
OPENVINO = {"providers": ["OpenVINOExecutionProvider"]}


class IndexInMemory(Index):
    def flush(self):
        return True


class FakeLoanFolders:
    def __init__(self):
        # By folder name: its size, and the signatures of the model that it was last lent for.
        self.sizes, self.lent_for = {}, {}

    def create(self, loan, templates):
        self.sizes[loan.folder] = max(map(self.size, templates), default=0)
        return self.sizes[loan.folder]

    def begin(self, loan, model_files, timing_cache):
        self.lent_for[loan.folder] = model_files

    def checkpoint(self, loan):
        pass

    def end(self, loan):
        self.lent_for.pop(loan.folder, None)

    def size(self, artifact):
        return self.sizes.get(artifact.folder, 0)


class FakeRecordFiles:
    def __init__(self):
        # By the model's path and then by the plan's id, the hit that was recorded.
        self.hits = {}

    def write(self, hit, plain_seconds):
        entries = self.hits.setdefault(hit.model.path, {})
        before, entries[hit.plan.id] = entries.get(hit.plan.id), hit
        return before != hit

    def delete(self, path):
        self.hits.pop(path, None)

    def retain(self, paths):
        self.hits = {path: self.hits[path] for path in paths if path in self.hits}
        return list(self.hits)

    def find_lost(self, paths):
        return sorted(set(paths) - self.hits.keys())


class FakeCrashMarkers:
    def __init__(self):
        self.left_behind = []

    def abandoned(self):
        return list(self.left_behind)

    def remove(self, marker):
        self.left_behind.remove(marker)
        return True


class World:
    """It is also the core's disk, runner, targets, reader and builder."""

    total = 10**12

    def __init__(self, room=3, watched=()):
        """``room`` is the number of artifacts that fit under the cap."""
        self.ticks, self.wall = 1000.0, 1e9
        self.free_bytes = self.memory = self.total
        # By weights, how long a plain load takes if that is not one second.
        self.costs = {}
        # By weights, the verdict on its artifact if that is not "gains".
        self.verdicts = {}
        settings = Settings(Store(room * ARTIFACT_BYTES))
        self.settings = SimpleNamespace(current=settings, limits=lambda: "limits")
        self.watched = set(watched)
        self.index = IndexInMemory(Path("/nowhere"))
        # By path: the signature and, for a model, its weights and metadata.
        self.files = {PYTHON: ((0,) * 5, None)}
        # By an artifact's folder: the plan and the weights that it was really built from.
        self.made_from = {}
        # The folders that sessions hold, the files open for writing, and the live processes.
        self.held, self.writers, self.processes = set(), set(), set()
        self.pins, self.copy_times = {}, {}
        self.loan_folders, self.record_files = FakeLoanFolders(), FakeRecordFiles()
        self.crash_markers = FakeCrashMarkers()
        # The release of onnxruntime, or None while the interpreter is being upgraded.
        self.release = "1.30.0"
        self.compiles, self._stamps, self.finished = 0, 0, []
        self.measured = 0
        self.restart()

    def restart(self):
        """Start another daemon. The index and the disk stay, and all tasks are lost."""
        for folder in self.unpublished() - {artifact.folder for artifact in self.index.artifacts}:
            self.made_from.pop(folder, None)
        self.running, self.finished, self.cancelled, self._targets = {}, [], set(), {}
        outside = Outside(
            clock=lambda: self.ticks,
            now=lambda: self.wall,
            settings=self.settings,
            watched_configurations=lambda path: [{}] if path in self.watched else [],
            open_process=self._open_process,
            index=self.index,
            disk=self,
            loan_folders=self.loan_folders,
            record_files=self.record_files,
            crash_markers=self.crash_markers,
            runner=self,
            targets=self,
            reader=self,
            builder=self,
        )
        core = Core(outside)
        self.state, self.view, self.timers = core.state, core.state.view, core.timers
        self.engine, self.warmer, self.tracker = core.engine, core.warmer, core.tracker
        self.scheduler, self.collector = core.scheduler, core.collector
        self.lending, self.byte_copies, self.crashes = core.lending, core.copies, core.crashes
        self.records, self.maintenance = core.records, core.maintenance
        self.maintenance.start()
        self.timers.add_all(sorted(self.watched))

    # What a test does

    def pass_time(self, seconds):
        self.ticks += seconds
        self.wall += seconds

    def write(self, path, weights, metadata="m", size=1):
        self.files[path] = (self._stamp(size), (weights, metadata))
        if path.startswith(COPIES):
            self.copy_times[path] = self.wall

    def run(self, task, error_kind=None):
        """Do the task's work now, or have it fail. The core learns of that in ``deliver``."""
        work = self.running.pop(task)
        try:
            if error_kind or task in self.cancelled:
                raise WorkerError("it went wrong", error_kind or "cancelled")
            task.result = work()
        except WorkerError as error:
            task.error = error
        self.finished.append(task)

    def deliver(self):
        self.scheduler.finish(self.finished.pop(0))

    def complete(self, task):
        """Run and deliver work until this task is done."""
        while not task.done.is_set():
            if self.finished:
                self.deliver()
            else:
                self.run(task if task in self.running else next(iter(self.running)))

    def settle(self, limit=300):
        """Let all work end and all that is due happen. Return False if that never stops."""
        for _ in range(limit):
            if self.finished:
                self.deliver()
            elif self.running:
                self.run(next(iter(self.running)))
            elif path := self.warmer.next_due():
                self.warmer.warm(path)
            elif (self.timers.next_time() or math.inf) <= self.ticks + 0.2:
                self.pass_time(0.2)
            else:
                return True
        return False

    def lookup(self, path, wait=True, ask=None, **how):
        """Do as a connection's thread does, with the work that it waits for ending at once."""
        lookup = Lookup(path=path, ask=ask or {}, wait=wait, **how)
        while isinstance(found := self.engine.advance(lookup), Wait):
            if found.task:
                self.complete(found.task)
            else:
                self.pass_time(found.until - self.ticks)
        return found

    def borrow(self, path):
        """Return the loan for a model that has been read, as in a reply, with its folder's name."""
        plan, model = self.make(OPENVINO, None).plan, self.tracker.current(path)
        loan = model and not model.problem and self.lending.lend(plan, plan.folder_kind, model)
        return loan and loan | {"name": loan["folder"].removeprefix(STORE)}

    def crash_app(self, key):
        """An app dies, of an unknown cause, in its first run on this artifact."""
        self.crash_markers.left_behind.append(Marker(f"{key}.1.0", key, token=1))
        self.crashes.review()

    def unpublished(self):
        """The folders of the builds that have ended, and whose outcome is yet to be delivered."""
        results = (task.result for task in self.finished)
        return {built.artifact.folder for built in results if isinstance(built, Built)}

    def _stamp(self, size=1):
        self._stamps += 1
        return (1, self._stamps, size, 0, 0)

    def _open_process(self, pid):
        return SimpleNamespace(has_ended=lambda: pid not in self.processes, close=lambda: None)

    # The runner

    def start(self, task, work):
        task.workers, self.running[task] = None, work

    def hurry(self, task):
        assert task.urgent

    def cancel(self, task):
        self.cancelled.add(task)

    # The disk

    def signature(self, path):
        return self.files.get(path, (None,))[0]

    def free(self):
        return self.free_bytes

    def free_memory(self):
        return self.memory

    def overhead(self):
        return 0

    def contains(self, path):
        return path.startswith(STORE)

    def folder(self, artifact):
        return STORE + artifact.folder

    def is_held(self, artifact):
        return artifact.folder in self.held

    def is_in_use(self, path):
        return path in self.held

    def remove(self, artifact):
        self.made_from.pop(artifact.folder, None)
        self.loan_folders.sizes.pop(artifact.folder, None)
        for name in [name for name in self.files if name.startswith(f"{self.folder(artifact)}/")]:
            del self.files[name]

    def needed(self, artifact, metadata):
        folder, names = self.folder(artifact), artifact.needed(metadata)
        files = [(f"{folder}/{name}", artifact.files[name].signature) for name in names]
        return files, all(self.signature(path) == seen for path, seen in files)

    def survey(self, rows, busy):
        folders = {*self.made_from, *self.loan_folders.sizes}
        return Survey(missing=[row for row in rows if row.folder not in folders])

    def copies(self):
        return {path: written for path, written in self.copy_times.items() if path in self.files}

    def delete_copy(self, path):
        del self.files[path]

    def read_pins(self):
        return self.pins

    def write_pins(self, pins):
        self.pins = pins

    def _do_nothing(self, *arguments, **more):
        pass

    create_copies_folder = forget_recent_checks = _do_nothing
    delete_outlines = delete_timing_caches = delete_leftovers = _do_nothing

    # The targets

    def known(self, body):
        return self._targets.get((repr(body), self.release))

    def make(self, body, workers):
        """A body with a ``runtime`` is an app's. It needs no probe, and is stored without that."""
        stored_form = {name: value for name, value in body.items() if name != "runtime"}
        ask, release = (
            Document(short_id(stored_form), stored_form),
            body.get("runtime", self.release),
        )
        if release:
            runtime = Runtime(release, "onnxruntime", "", "/site/ort", BUILT_IN)
            options = Ask(
                python=PYTHON,
                dimensions=body.get("dimensions", {}),
                providers=tuple(map(Provider, body.get("providers", ()))),
            )
            target = Target(ask, make_plan(options, runtime, False), runtime=runtime)
        else:
            target = Target(ask, None, ("failed", "it has no working onnxruntime"))
        self._targets[repr(body), self.release] = target
        return target

    # The reader and the builder

    def read(self, task, path):
        seen, content = self.files.get(path, (None, None))
        if not content:
            missing = Model(path, ((path, None),), trusted=True, problem="the file does not exist")
            return Reading(missing, changes=[], bytes_read=0)
        weights, metadata = content
        is_open = path in self.writers
        model = Model(
            path,
            files=((path, seen),),
            trusted=not is_open,
            structure="s",
            weights=weights,
            metadata=metadata,
            layout="l",
            traits=("writing",) if is_open else (),
        )
        return Reading(model, changes=[], bytes_read=1)

    def build(self, task, plan, model, access, may_compile):
        self._check_source(model)
        self.compiles += 1
        key, folder = plan.keys(model)[0], f"{self.compiles}"
        self.made_from[folder] = (plan.id, self.files[model.path][1][0])
        files = self._stored(folder, "weights.bin", ARTIFACT_BYTES) | self._stored(folder, TRIED)
        files |= self._stored(folder, graph_file(model.metadata))
        cost = self.costs.get(model.weights, 1)
        return Built(
            Artifact(key, folder, "graph", "CPU", files, cost, self.wall),
            "built",
            measurement=self._measure(key, model),
        )

    def check(self, task, plan, model, stored):
        return Built(
            self.verify(task, stored, everything=True),
            "checked",
            measurement=self._measure(stored.key, model),
        )

    def verify(self, task, artifact, everything):
        for name, file in artifact.files.items():
            if self.signature(f"{self.folder(artifact)}/{name}") != file.signature:
                raise WorkerError("its artifact was damaged", "damaged")
        return artifact

    def restamp(self, task, artifact, model, needed):
        artifact = self.verify(task, artifact, everything=False)
        if artifact.serves(model.metadata):
            return artifact
        self._check_source(model)
        graph = self._stored(artifact.folder, graph_file(model.metadata))
        return replace(artifact, files=artifact.files | graph)

    def _measure(self, key, model):
        self.measured += 1
        return Measurement(key, self.verdicts.get(model.weights, "gains"))

    def _check_source(self, model):
        if self.signature(model.path) != model.files[0][1] or model.path in self.writers:
            raise WorkerError("it changed while it was being read", "changed")

    def _stored(self, folder, name, size=0):
        self.files[f"{STORE}{folder}/{name}"] = (seen := self._stamp(), None)
        return {name: StoredFile(size, "", seen)}
