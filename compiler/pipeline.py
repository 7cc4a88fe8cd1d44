"""One build: copy, compile, stamp, test-load and seal, each step in a worker."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ortcache.compiler.ask import Runtime
from ortcache.compiler.options import Bypass
from ortcache.compiler.plan import BUILT_GRAPH, DATA_FILE, LoadOptions, Plan, toolchain_facts
from ortcache.compiler.process import Crew, Worker, WorkerError
from ortcache.config.names import CPU, short_name
from ortcache.store import artifacts
from ortcache.store.artifacts import EP_CACHE, Manifest
from ortcache.store.records import Kind, Model, StoredFile, graph_file, is_graph_file
from ortcache.store.signature import signature, unchanged

_ROLES = ("inputs", "outputs", "overridable initializers")
_OPENVINO_FRONTEND = "libopenvino_ir_frontend"


@dataclass
class Pipeline:
    plan: Plan
    model: Model
    crew: Crew
    # A staging folder. The artifact grows in ``folder``, below it.
    scratch: Path
    timeout: float
    announce: Callable[[str], None]

    def __post_init__(self) -> None:
        self.plan = self.plan.for_worker()
        self.folder = self.scratch / "artifact"

    def build(self) -> Manifest:
        """Leave a sealed artifact in ``folder``, of the first kind that works."""
        errors = []
        ways = [(kind, False) for kind in self.plan.description.kinds]
        if self.plan.lead == CPU:
            # ORT cannot save the prepacked form of every weight, such as a sparse one.
            ways.insert(0, ("graph", True))
        for kind, prepack in ways:
            if kind == "folder" and self.plan.quantize:
                errors.append(WorkerError("a provider's own cache cannot hold a quantized model"))
                continue
            self.clear()
            try:
                # Both import onnxruntime while the steps before theirs are under way.
                with self._worker() as compiler, self._worker() as tester:
                    return self._build(kind, prepack, compiler, tester)
            except WorkerError as error:
                if error.kind != "refused":
                    raise
                errors.append(error)
        raise errors[0]

    def clear(self) -> None:
        artifacts.delete(list(self.scratch.iterdir()))
        self.folder.mkdir()

    def adopt(self, manifest: Manifest, checksums: dict[str, str]) -> Manifest:
        """Give a download the checks of a build, and this model's metadata."""
        with self._worker() as tester:
            metadata = None
            if manifest.kind != "folder":
                graphs = [name for name in checksums if is_graph_file(name)]
                if len(graphs) != 1:
                    raise WorkerError("it has no graph file", "corrupt")
                del checksums[graphs[0]]
                (self.folder / graphs[0]).rename(self.folder / BUILT_GRAPH)
                metadata = self._stamp(self.model.path, None)
            return self._finish(tester, manifest, metadata, checksums)

    def _worker(self) -> closing[Worker]:
        ask = self.plan.ask
        assert ask.python
        return self.crew.ort(ask.python, ask.env, os.path.dirname(self.plan.runtime.folder))

    def _build(self, kind: Kind, prepack: bool, compiler: Worker, tester: Worker) -> Manifest:
        source = self._stage_source()
        if kind == "folder":
            (self.folder / EP_CACHE).mkdir()
        self.announce("compiling")
        built = self._open(
            compiler, source, self.plan.build_options(kind, str(self.folder), prepack)
        )
        written = artifacts.listing(self.folder)
        if not (written if kind == "folder" else BUILT_GRAPH in written):
            raise Bypass(self._nothing_taken())
        # What the app is spared ends where the saving starts, which the folder's mtime tells.
        saved_at = self.folder.stat().st_mtime if kind == "graph" else built["ended"]
        seconds = max(0.0, min(saved_at - built["started"], built["cpu_seconds"]))
        if kind != "folder":
            self._stamp(source, str(self.folder / DATA_FILE))
        # With the copy gone, the test-load also proves that the artifact needs nothing of it.
        if source != self.model.path:
            (self.scratch / "source").rename(self.scratch / "spent")
        key = self.plan.key(kind, self.model)
        manifest = Manifest(key, kind, self.plan.label, built["interface"], seconds)
        return self._finish(tester, manifest, built["metadata"], {})

    def _finish(
        self, tester: Worker, manifest: Manifest, metadata: Any, known: dict[str, str]
    ) -> Manifest:
        """Test-load and seal at once, as one needs a core and the other mostly the disk."""
        self.announce("test-loading")
        with ThreadPoolExecutor(1) as pool:
            seal = self.crew.beside().chore
            sealed = pool.submit(seal, "seal", folder=str(self.folder), known=known)
            self._test_load(tester, manifest.kind, manifest.interface, metadata)
            self.announce("sealing")
        files = msgspec.convert(sealed.result(), dict[str, StoredFile])
        return replace(manifest, label=self.plan.label, files=files)

    def _nothing_taken(self) -> str:
        """A device that does not exist looks the same, so the options are part of the reason."""
        lead = next(p for p in self.plan.ask.providers if p.name == self.plan.lead)
        given = ", ".join(f"{name}={value}" for name, value in lead.options.items())
        return f"{lead.name} takes no node of this model{given and f' with {given}'}"

    def _stage_source(self) -> str:
        if self.plan.description.by_path:
            return self.model.path
        self.announce("copying")
        into = self.scratch / "source"
        source: str = self.crew.chore("snapshot", files=self.model.files, into=str(into))
        if not self.plan.quantize:
            return source
        self.announce("quantizing")
        target = f"{os.path.dirname(source)}.int8.onnx"
        env = {**os.environ, "TMPDIR": str(into)}
        self.crew.lone_chore("quantize", env, self.timeout, None, source=source, target=target)
        return target

    def _stamp(self, source: str, data: str | None) -> Any:
        built, stamped = self.folder / BUILT_GRAPH, self.folder / graph_file(self.model.metadata)
        shown = self.crew.chore(
            "stamp",
            graph=str(built),
            target=str(stamped),
            source=source,
            expected=self.model.metadata,
            data=data,
        )
        built.unlink()
        return shown

    def _test_load(self, tester: Worker, kind: Kind, interface: list[Any], metadata: Any) -> None:
        graph = str(self.folder / graph_file(self.model.metadata))
        before = self._own_cache()
        try:
            options = self.plan.load_options(kind, str(self.folder))
            loaded = self._open(tester, self.model.path if kind == "folder" else graph, options)
        except WorkerError as error:
            if error.kind != "refused":
                raise
            raise WorkerError(f"{self._remedy()}the artifact does not load: {error}") from error
        finally:
            if kind == "folder" and not unchanged(self.model.files):
                raise WorkerError("the model changed meanwhile", "changed")
        if self._own_cache() != before:
            raise WorkerError(f"{self._remedy()}{self.plan.lead} compiles again despite its cache")
        for role, ours, theirs in zip(_ROLES, loaded["interface"], interface, strict=True):
            if ours != theirs:
                odd = next((value for value in ours if value not in theirs), ours)
                raise WorkerError(f"the artifact's {role} differ from the model's: {odd}")
        if metadata and loaded["metadata"] != metadata:
            raise WorkerError("the artifact's metadata differs from the model's")

    def _own_cache(self) -> list[Any]:
        folder = self.folder / EP_CACHE
        return [(name, signature(folder / name)) for name in artifacts.listing(folder)]

    def _remedy(self) -> str:
        if short_name(self.plan.lead) != "OpenVINO" or any(
            _OPENVINO_FRONTEND in fact for fact in self.plan.facts
        ):
            return ""
        return (
            f"this OpenVINO lacks its IR frontend; copy {_OPENVINO_FRONTEND} and libpugixml "
            f"into {self.plan.runtime.folder}/capi as docs/providers.md shows; without them "
        )

    def _open(self, worker: Worker, model: str, options: LoadOptions) -> Any:
        plan, ask = self.plan, self.plan.ask
        job = {
            "model": model,
            "options": options,
            "disabled_optimizers": ask.disabled_optimizers,
            "plugins": {p.name: p.library for p in ask.providers if p.library},
            "devices": {p.name: p.devices for p in ask.providers if p.devices},
            "accelerated": plan.description.accelerated,
        }
        try:
            opened = self.crew.run(worker, job, self.timeout)
        except WorkerError as error:
            error.args = (self._about_source(str(error), model),)
            raise
        runtime = msgspec.convert(opened["runtime"], Runtime)
        if not toolchain_facts(ask, runtime).items() <= plan.facts.items():
            raise WorkerError(
                f"the app runs onnxruntime {plan.runtime.version}, but {ask.python} now has "
                f"another build ({runtime.version}); restart the app",
                "setup",
            )
        for name in options["providers"]:
            if name not in opened["providers"]:
                words = worker.last_words()
                raise WorkerError(
                    f"{name} did not start, and ORT fell back{words and ': ' + words}"
                )
        return opened

    def _about_source(self, message: str, opened: str) -> str:
        is_copy = opened.startswith(str(self.scratch / "source"))
        return message.replace(opened, self.model.path) if is_copy else message
