"""Runs the steps of one build in a staging folder, each in a worker process.

1. Copy the source, so that the build reads exactly what was hashed.
2. If the toolchain is new, test on a tiny model what it can save.
3. Create a session that makes ORT save the artifact.
4. Run that session for reference results, while another worker repairs the saved graph.
5. Hide the copy, load the artifact in a second worker, and compare its results.
6. Measure the artifact against the copy, unless it is compiled or quantized.
7. Seal the artifact: compute the checksums of its files and flush them to disk.

If a step shows that the artifact is unusable, the build starts again with the next set of save
options, or the next kind of artifact. An artifact that was built elsewhere goes through ``adopt``
instead. Nothing here changes the store's artifacts; ``builder.py`` publishes the result.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ortcache import host
from ortcache._common import facts
from ortcache._common.messages import LoadOptions
from ortcache._common.protocol import COMPATIBILITY
from ortcache._common.signature import unchanged
from ortcache.compiler import abilities, footprint, gain, toolchain
from ortcache.compiler.kinds import BUILT_DATA, BUILT_GRAPH, DATA_FILE, Kind
from ortcache.compiler.meter import Meter
from ortcache.compiler.options import Bypass
from ortcache.compiler.plan import Plan
from ortcache.compiler.sessions import Sessions, cost_of
from ortcache.compiler.trial import Trial
from ortcache.config.units import format_size, plural
from ortcache.store import artifacts, timing_caches
from ortcache.store.artifacts import EP_CACHE, Manifest
from ortcache.store.paths import StorePaths, move
from ortcache.store.records import (
    GROWS_AT_RUN_TIME,
    TENSOR,
    TRIED,
    UNTRIED,
    Document,
    Measurement,
    Model,
    StoredFile,
    graph_file,
    is_graph_file,
)
from ortcache.workers.process import Worker, WorkerError, WorkerGroup

_ROLES = ("inputs", "outputs", "overridable initializers")
# The kinds of WorkerError that show an artifact, or the options that saved it, to be unusable.
UNUSABLE_ERRORS = ("refused", "crashed", "unsound", "file")


class NoRoom(WorkerError):
    """ORT was stopped, because it wrote more than the disk or the store's cap has room for."""


class NothingSaved(Bypass):
    """ORT saved nothing for this kind of artifact, although another kind may work."""


@dataclass(kw_only=True)
class Pipeline:
    plan: Plan
    model: Model
    workers: WorkerGroup
    # The staging folder. The artifact is assembled in its subfolder ``folder``.
    scratch: Path
    timeout: float
    # Reports the current step to callers that are waiting.
    announce: Callable[[str], None]
    # Returns how many more bytes may be written to the disk.
    room: Callable[[], int]
    # The setting ``store.max_size``.
    cap: int
    store: StorePaths
    # Receives the result of testing the toolchain, for the index.
    learn: Callable[[Document], None]

    def __post_init__(self) -> None:
        self.plan = self.plan.for_worker()
        self.scratch = Path(host.for_providers(str(self.scratch)))
        self.folder = self.scratch / "artifact"
        self.pool = str(self.store.tensors)
        self.trial_seconds = 0.0
        self.measurement: Measurement | None = None
        self._timing_cache = self.scratch / "kept"
        self._hidden_source = self.scratch / "hidden"
        self._graph = self.folder / graph_file(self.model.metadata)
        self._sessions = Sessions(self.plan, self.workers, self.timeout, self.scratch / "options")

    def build(self) -> Manifest:
        """Leave a sealed artifact in ``folder``, from the first save options that work."""
        errors: list[WorkerError | NothingSaved] = []
        pack = footprint.may_pack(
            footprint.source_bytes(self.model),
            room=self.room(),
            cap=self.cap,
            setting=self.plan.prepacking,
        )
        for kind in self.plan.kinds:
            if kind.loads_source and self.plan.quantize:
                errors.append(WorkerError("a provider's own cache cannot hold a quantized model"))
                continue
            # An unsuitable kind is still tried if there is no other to fall back to. A quantized
            # model cannot fall back to the provider's own cache.
            has_no_fallback = kind in self.plan.usable_kinds[-1:] or self.plan.quantize
            if not (has_no_fallback or kind.suits(self.model, self.plan.source_options())):
                continue
            for options in kind.save_options(self.plan.source_options(), str(self.folder), pack):
                # The first attempt may have tested the toolchain, and ruled this kind out.
                if kind not in self.plan.usable_kinds:
                    break
                # What the previous attempt compiled can be reused, unless a crash truncated it.
                is_intact = bool(errors) and getattr(errors[-1], "kind", None) != "crashed"
                self.clear(keep_cache=is_intact and self.plan.description.context_fills_folder)
                try:
                    # Rewriting the graph could be what failed, so only the first attempt does it.
                    return self._build(kind, options, rewrite=kind.may_rewrite() and not errors)
                except NothingSaved as error:
                    errors.append(error)
                except WorkerError as error:
                    # If the room ran out, an attempt without prepacked weights may still fit.
                    may_fit = isinstance(error, NoRoom) and pack and not errors
                    if not (error.kind in UNUSABLE_ERRORS or may_fit):
                        raise
                    errors.append(error)
        if not self.plan.usable_kinds:
            raise WorkerError(str(self.plan.defect), "provider")
        raise next((error for error in errors if isinstance(error, WorkerError)), errors[-1])

    def clear(self, keep_cache: bool = False) -> None:
        """Delete an attempt's files. With ``keep_cache``, the provider's cache folder stays."""
        self.folder.mkdir(exist_ok=True)
        spared = {self.folder, self._timing_cache}
        if keep_cache:
            spared.add(self.folder / EP_CACHE)
        artifacts.delete({*self.scratch.iterdir(), *self.folder.iterdir()} - spared)

    def adopt(
        self, manifest: Manifest, checksums: dict[str, str], *, is_stored: bool = False
    ) -> Manifest:
        """Check and seal an artifact that was downloaded, or stored by an earlier release.

        The artifact must be in ``folder``, with at most one graph file, and ``checksums`` has those
        of its files. It is given this model's metadata. An artifact of release 0.1.0 has had no
        repairs and no trial, so it gets them here, and is measured. Any other is measured only if
        it is in doubt, as a stored one always is when it is checked.
        """
        kind = self.plan.kind_of(manifest.key, self.model)
        # Release 0.2.0's key is still looked up, so a stored artifact need not move from it.
        may_stay = is_stored and manifest.key == self.plan.previous_key(kind, self.model)
        key = manifest.key if may_stay else self.plan.key(kind, self.model)
        manifest = replace(manifest, key=key, kind=kind.name)
        trial, metadata = self._trial(kind), None
        has_trial_note = bool(checksums.keys() & {TRIED, UNTRIED})
        # Release 0.1.0 copied data files to their normalized paths, so two could become one.
        normalized = {os.path.normpath(path) for path, _ in self.model.files}
        if not has_trial_note and len(normalized) < len(self.model.files):
            raise WorkerError("release 0.1.0 may have mixed up this model's data files")
        is_in_doubt = is_stored or self.plan.description.accelerated
        is_in_doubt |= gain.is_doubtful(manifest.plain_seconds, manifest.load_seconds)
        with self._sessions.worker() as tester:
            if not kind.loads_source:
                graphs = [name for name in checksums if is_graph_file(name)]
                if len(graphs) != 1:
                    raise WorkerError("it has no graph file", "corrupt")
                del checksums[graphs[0]]
                move(self.folder / graphs[0], self.folder / BUILT_GRAPH)
                written = self._write_graph(
                    self.workers, self.model.path, data=None if has_trial_note else DATA_FILE
                )
                metadata = written["metadata"]
                if written["data_changed"]:
                    checksums.pop(DATA_FILE, None)
            if not has_trial_note and not kind.compiles:
                with self._sessions.worker() as plain:
                    source = self._copy_source()
                    self.announce("trying")
                    opened = self._open_source(plain, source, self.plan.source_options())
                    trial.observe(plain, opened["cases"], source)
                return self._finish(
                    tester, trial, manifest, source=source, metadata=metadata, checksums=checksums
                )
            if not has_trial_note:
                (self.folder / UNTRIED).write_text("comparing it would take a second compile")
            # Its builder has compared it with the source, so here it only has to run. One that is
            # noted as untried is only loaded.
            return self._finish(
                tester,
                trial,
                manifest,
                source=self._copy_source() if is_in_doubt and self._can_load_again(kind) else None,
                metadata=metadata,
                checksums=checksums,
                without_reference=UNTRIED not in checksums,
            )

    def _trial(self, kind: Kind) -> Trial:
        return Trial(self._sessions, kind, random="random" in self.model.traits)

    def _can_load_again(self, kind: Kind) -> bool:
        """False if loading the source is a compile, or gives other results than the artifact."""
        return not (kind.compiles or self.plan.quantize)

    def _build(self, kind: Kind, options: LoadOptions, *, rewrite: bool) -> Manifest:
        trial = self._trial(kind)
        # Each worker is started early, so that it imports onnxruntime during the steps before its
        # own. The tester outlives the compiler.
        with ExitStack() as outer:
            with self._sessions.worker() as compiler:
                source = self._copy_source()
                tester = outer.enter_context(self._sessions.worker())
                if self.plan.abilities is None:
                    self._test_toolchain(compiler, kind)
                self.announce("compiling")
                built = self._compile(compiler, source, options, kind)
                seconds = self._estimate_plain_seconds(kind, built)
                self.announce("trying")
                with ThreadPoolExecutor(1) as pool:
                    repairing = None
                    if not kind.loads_source:
                        repairing = pool.submit(
                            self._write_graph,
                            self.workers.parallel_group(),
                            source,
                            data=BUILT_DATA,
                            rewrite=rewrite,
                            split=kind.shares_tensors,
                            branches="inline" if kind.is_last_resort(options) else "hoist",
                        )
                        repairing.add_done_callback(lambda _: artifacts.flush_ahead(self.folder))
                    if kind.differs_while_saving():
                        self._open_source(compiler, source, self.plan.source_options())
                    trial.observe(compiler, built["cases"], source)
                if repairing:
                    repairing.result()
            # With the copy out of its place, the trial proves that the artifact does not need it.
            if source != self.model.path:
                move(self.scratch / "source", self._hidden_source)
            manifest = Manifest(
                key=self.plan.key(kind, self.model),
                kind=kind.name,
                label=self.plan.label,
                interface=built["interface"],
                plain_seconds=seconds,
            )
            # A shared tensor is named by its checksum, so sealing need not read it again.
            names = artifacts.listing(self.folder) if kind.shares_tensors else ()
            checksums = {name: name.removesuffix(TENSOR) for name in names if name.endswith(TENSOR)}
            return self._finish(
                tester,
                trial,
                manifest,
                source=source,
                metadata=built["metadata"],
                checksums=checksums,
            )

    def _estimate_plain_seconds(self, kind: Kind, built: Any) -> float:
        """Estimate a load without ortcache from the session that has saved the artifact.

        Saving a graph is excluded, and the folder's mtime shows when it began. The CPU time limits
        the result, since the machine may be busy.
        """
        saved_at = built["ended"] if kind.compiles else self.folder.stat().st_mtime
        seconds: float = min(saved_at - built["started"], built["cpu_seconds"])
        return max(0.0, seconds)

    def _test_toolchain(self, worker: Worker, kind: Kind) -> None:
        self.announce("trying the provider")
        found = abilities.find(self._sessions, worker, self.scratch)
        self.plan = self.plan.knowing(found)
        stamp = toolchain.stamp(self.plan.runtime)
        origin = {"python": self.plan.ask.python, "of": list(stamp or ())}
        self.learn(Document(self.plan.abilities_id, found | origin))
        if kind not in self.plan.usable_kinds:
            raise NothingSaved(f"{self.plan.main_provider.name} cannot save this kind of artifact")

    def _compile(self, worker: Worker, source: str, options: LoadOptions, kind: Kind) -> Any:
        """Create the session that saves the artifact, and return the worker's reply."""
        size = footprint.source_bytes(self.model)
        disk_room = footprint.output_limit(size, self.room())
        room = min(disk_room, footprint.cap_limit(size, self.cap))
        main_provider = self.plan.main_provider
        stored_timing_cache = self.store.timing_caches / self.plan.timing_cache_id
        if kind.loads_source:
            (self.folder / EP_CACHE).mkdir(exist_ok=True)
        if main_provider.description.timing_cache_options:
            timing_caches.copy_out(
                [stored_timing_cache, *self.plan.own_folders],
                main_provider.description.timing_cache_files,
                self._timing_cache,
            )
            options = main_provider.add_timing_cache(options, str(self._timing_cache))
        try:
            built = self._open_source(worker, source, options, room)
        finally:
            # ORT does not always report a write that failed.
            written = artifacts.listing(self.folder)
            if sum((self.folder / name).stat().st_size for name in written) >= room:
                raise self._no_room(disk_room if room == disk_room else None)
        timing_caches.store_grown_files(self._timing_cache, stored_timing_cache)
        is_dynamic = _is_dynamic(built["interface"])
        compiles_at_run = is_dynamic and main_provider.compiles_at_run
        if compiles_at_run and not (written and kind is self.plan.folder_kind):
            raise NothingSaved(
                f"{main_provider.name} compiles a model with free dimensions only as it runs"
            )
        if not kind.was_saved(written):
            raise NothingSaved(self._no_nodes_reason(is_dynamic))
        if compiles_at_run:
            # Each trial input would cost another compile, for a shape that no app may ever use.
            return built | {"cases": []}
        return built

    def _no_room(self, disk_room: int | None) -> NoRoom:
        if disk_room is None:
            text = f"its artifact exceeds store.max_size ({format_size(self.cap)})"
            return NoRoom(text, "oversize")
        text = f"its artifact outgrew the {format_size(disk_room)} that store.min_free leaves"
        return NoRoom(text, "disk")

    def _write_trial_note(self, trial: Trial) -> None:
        if compared := trial.compared_inputs():
            text = f"it gave the model's results on {plural(compared, 'input')}"
        elif trial.observed:
            text = "it ran, but the model's results were empty, random or undefined"
        elif trial.problem:
            text = f"no input that ortcache can make runs on the model: {trial.problem}"
        else:
            text = "each input would have taken another compile"
        (self.folder / (TRIED if compared else UNTRIED)).write_text(text, "utf-8", "replace")

    def _finish(
        self,
        tester: Worker,
        trial: Trial,
        manifest: Manifest,
        *,
        source: str | None,
        metadata: Any,
        checksums: dict[str, str],
        without_reference: bool = False,
    ) -> Manifest:
        """Load, run, measure and seal the artifact.

        ``source`` is the copy to compare it with, and ``checksums`` has those that are known.
        """
        self.announce("trying")
        loaded = self._test_load(tester, trial.kind, manifest.interface, metadata)
        is_cache_folder = trial.kind.loads_source
        is_dynamic = _is_dynamic(loaded["interface"])
        if is_cache_folder and self.plan.description.grows(has_free_dimensions=is_dynamic):
            (self.folder / GROWS_AT_RUN_TIME).write_text(
                "apps get a copy, to which other shapes may add"
            )
        seal = partial(
            self.workers.parallel_group().run_file_job,
            "seal",
            folder=str(self.folder),
            known={} if is_cache_folder else checksums,
        )
        if without_reference:
            trial.run_without_reference(tester, loaded["cases"])
        else:
            self._compare(tester, trial, None if trial.kind.compiles else source)
        if not {TRIED, UNTRIED} & set(os.listdir(self.folder)):
            self._write_trial_note(trial)
        cost = cost_of(loaded)
        with ThreadPoolExecutor(1) as pool:
            # Measuring needs a core and sealing mostly needs the disk, so they overlap. They cannot
            # if the session keeps its files locked.
            sealing = None if host.LOCKS_OPEN_FILES else pool.submit(seal)
            if source and self._can_load_again(trial.kind):
                self.announce("measuring")
                self._reveal_source()
                meter = Meter(self._sessions, tester, trial.kind, graph=self._graph)
                self.measurement = found = meter.measure(manifest.key, source, self.scratch)
                if found.has_costs:
                    manifest = replace(manifest, plain_seconds=gain.plain_seconds(found))
                    cost = found.artifact
            self.announce("sealing")
            if sealing:
                files = sealing.result()
            else:
                self._sessions.close(tester)
                files = seal()
        self.trial_seconds = trial.seconds
        return replace(
            manifest,
            label=self.plan.label,
            interface=loaded["interface"],
            files=msgspec.convert(files, dict[str, StoredFile]),
            load_seconds=cost.seconds,
        )

    def _compare(self, tester: Worker, trial: Trial, source: str | None) -> None:
        """Ignore only the values that also differ between plain sessions of ``source``."""
        try:
            trial.compare(tester)
        except WorkerError as error:
            if error.kind != "unsound" or not source:
                raise
            self._reveal_source()
            if not trial.find_undefined(tester, source):
                raise
            self._load(tester, trial.kind)
            trial.compare(tester)

    def _reveal_source(self) -> None:
        if self._hidden_source.exists():
            move(self._hidden_source, self.scratch / "source")

    def _no_nodes_reason(self, is_dynamic: bool) -> str:
        main_provider = self.plan.main_provider
        text = f"{main_provider.name} takes no node of this model"
        # A device that does not exist has the same effect, so the reason shows the options.
        if given := main_provider.options_in(self.plan.source_options()):
            text += " with " + ", ".join(f"{name}={facts.shown(name, given)}" for name in given)
        if not is_dynamic:
            return text
        if self.plan.folder_kind:
            return f"{text}, or compiles it only as it runs"
        return f"{text}; it may need its free dimensions fixed"

    def _copy_source(self) -> str:
        """Return the model file to build from: a private copy, quantized if asked."""
        # This provider's cache would be valid only for the path of the copy.
        if self.plan.description.finds_by == "path":
            return self.model.path
        self.announce("copying")
        into = self.scratch / "source"
        source: str = self.workers.run_file_job("snapshot", files=self.model.files, into=str(into))
        if not self.plan.quantize:
            return source
        self.announce("quantizing")
        target = str(into / "ortcache-int8.onnx")
        env = {**os.environ, "TMPDIR": str(into)}
        self.workers.run_file_job_in_new_worker(
            "quantize", env=env, timeout=self.timeout, source=source, target=target
        )
        return target

    def _open_source(
        self, worker: Worker, source: str, options: LoadOptions, room: int | None = None
    ) -> Any:
        try:
            return self._sessions.open(worker, source, options, room)
        except WorkerError as error:
            # The user knows the model's path, and not that of the copy.
            error.args = (str(error).replace(source, self.model.path),)
            raise

    def _write_graph(
        self,
        workers: WorkerGroup,
        source: str,
        *,
        data: str | None,
        rewrite: bool = False,
        split: bool = False,
        branches: str | None = None,
    ) -> Any:
        """Turn the graph that ORT saved into the artifact's, with the source's metadata.

        With ``data``, the current name of the data file, the graph and that file are repaired too.
        ``rewrite`` rearranges nodes for a faster load, and ``split`` makes the tensors shareable.
        ``branches`` is "hoist" to move their weights into the main graph, or "inline".
        """
        built = self.folder / BUILT_GRAPH
        written = workers.run_file_job(
            "stamp",
            graph=str(built),
            target=str(self._graph),
            source=source,
            expected=self.model.metadata,
            data=[str(self.folder / data), str(self.folder / DATA_FILE)] if data else None,
            tune=rewrite,
            branches=branches,
            keep_prepacked=self.plan.prepacking == "always",
            pool=self.pool if split else None,
        )
        artifacts.delete([built])
        return written

    def _test_load(self, tester: Worker, kind: Kind, interface: list[Any], metadata: Any) -> Any:
        """Load the artifact, and check that its interface and metadata are the source's."""
        loaded = self._load(tester, kind)
        # A manifest that was restored from the index has no interface to compare with.
        interface = interface or loaded["interface"]
        (_, outputs, _), (_, loaded_outputs, _) = interface, loaded["interface"]
        changed = [output[0] for output in outputs if output not in loaded_outputs]
        # ORT may report another shape for an output of the saved graph than for the source's.
        if changed and not kind.loads_source:
            self.workers.run_file_job("pin_outputs", graph=str(self._graph), names=changed)
            loaded = self._load(tester, kind)
        for role, actual, expected in zip(_ROLES, loaded["interface"], interface, strict=True):
            if actual != expected:
                differing = next((value for value in actual if value not in expected), actual)
                raise WorkerError(
                    f"the artifact's {role} differ from the model's: {differing}", "unsound"
                )
        if (
            metadata
            and loaded["metadata"]
            and _without_compatibility(loaded["metadata"]) != _without_compatibility(metadata)
        ):
            raise WorkerError("the artifact's metadata differs from the model's", "file")
        return loaded

    def _load(self, tester: Worker, kind: Kind) -> Any:
        """Load the artifact as an app would. A provider's cache folder must not change."""
        before = artifacts.signatures(self.folder / EP_CACHE)
        model = self.model.path if kind.loads_source else str(self._graph)
        try:
            options = self.plan.load_options(kind, str(self.folder))
            loaded = self._sessions.open(tester, model, options)
        except WorkerError as error:
            if error.kind not in UNUSABLE_ERRORS:
                raise
            raise error.within("the artifact does not load") from error
        finally:
            if kind.loads_source and not unchanged(self.model.files):
                raise WorkerError("the model changed meanwhile", "changed")
        if artifacts.signatures(self.folder / EP_CACHE) != before:
            raise WorkerError(f"{self.plan.main_provider.name} compiles again despite its cache")
        return loaded


def _is_dynamic(interface: list[Any]) -> bool:
    """Whether any input has a free dimension."""
    inputs, _, _ = interface
    return any(not isinstance(size, int) for _, _, shape in inputs for size in shape)


def _without_compatibility(metadata: dict[str, Any]) -> dict[str, Any]:
    """Drop the metadata entries that ORT adds to a compiled model."""
    entries = metadata["custom_metadata_map"].items()
    own = {name: value for name, value in entries if not name.startswith(COMPATIBILITY)}
    return metadata | {"custom_metadata_map": own}
