"""The kinds of artifact, and the session options that make ORT save and load each.

The pipeline treats all kinds alike and asks these classes about the differences. A new kind is a
class here, plus its name in a provider's row in ``providers.py``. Methods that take ``options`` are
given those of a plain session, and add to them in place.
"""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ortcache import host
from ortcache._common.facts import ENABLE_ALL
from ortcache._common.messages import LoadOptions
from ortcache._common.protocol import LEVEL
from ortcache.compiler.providers import Description
from ortcache.store.artifacts import EP_CACHE
from ortcache.store.records import Model

BUILT_GRAPH = "model.onnx"
# ORT saves its data under a name that no source uses, which shows which tensors it has saved and
# which still refer to the source's data.
BUILT_DATA = "ortcache-built.bin"
DATA_FILE = "weights.bin"
# Smaller tensors stay in the graph, where shape inference can read them.
MIN_EXTERNAL_BYTES = 1024
# The first release of ORT that can save prepacked weights.
FIRST_WITH_SAVED_PREPACKING = (1, 21)
# Before this release of ORT, planning buffer reuse takes time quadratic in the number of nodes.
FIRST_WITH_FAST_PLANNER = (1, 32)
# ORT_ENABLE_EXTENDED. The levels above it lay tensors out for the CPU's vector width.
LAST_PORTABLE_LEVEL = 2


@dataclass(frozen=True)
class MainProvider:
    """The execution provider that decides the kind of artifact, and the release of ORT it is in."""

    name: str
    description: Description
    release: tuple[int, ...]
    # Whether it compiles a model with free dimensions only when the session runs.
    compiles_at_run: bool = False

    def options_in(self, options: LoadOptions) -> dict[str, str]:
        """Return this provider's options, as the dictionary that ``options`` holds."""
        chosen: dict[str, str] = options["provider_options"][options["providers"].index(self.name)]
        return chosen

    def add_options(
        self, options: LoadOptions, templates: dict[str, str], **paths: str
    ) -> LoadOptions:
        """Add provider options from templates, with ``paths`` filled in."""
        paths = {name: host.for_providers(path) for name, path in paths.items()}
        chosen = self.options_in(options)
        chosen |= {name: value.format(**paths) for name, value in templates.items()}
        return options

    def add_timing_cache(self, options: LoadOptions, folder: str) -> LoadOptions:
        """Point the provider's timing cache at this folder, unless the app has its own."""
        given = self.options_in(options)
        missing = {k: v for k, v in self.description.timing_cache_options.items() if k not in given}
        return self.add_options(options, missing, timing=folder)


class Kind:
    name: str
    # Whether the provider compiles. That can take minutes, so it is never repeated for a trial.
    compiles = True
    # Whether apps load the source model together with the artifact, which then has no graph.
    loads_source = False
    # Whether its data is plain tensors, which can be shared with other artifacts.
    shares_tensors = False

    def __init__(self, main_provider: MainProvider) -> None:
        self.main_provider = main_provider

    def key_suffix(self, model: Model) -> str:
        """Return what the key must cover for this kind, beyond the plan and the content."""
        return ""

    def suits(self, model: Model, options: LoadOptions) -> bool:
        """Return False if building this kind is known to fail for this model and options."""
        return True

    def save_options(
        self, options: LoadOptions, folder: str, pack: bool = True
    ) -> Iterator[LoadOptions]:
        """Yield the options that make ORT save the artifact into the folder, best first.

        The pipeline tries the next set if a build fails. Without ``pack``, no set saves prepacked
        weights.
        """
        raise NotImplementedError

    def is_last_resort(self, options: LoadOptions) -> bool:
        """Whether these are the last of several save options, where nothing needless is risked."""
        return False

    def was_saved(self, files: Collection[str]) -> bool:
        """Whether these files, which ORT has written, make an artifact of this kind."""
        if self.loads_source:
            return bool(files)
        return BUILT_GRAPH in files

    def for_loading(self, options: LoadOptions, folder: str) -> LoadOptions:
        """Return the options with which to load the artifact in this folder."""
        return options

    def for_speed(self, options: LoadOptions) -> LoadOptions:
        """Return the options that make any load faster, also that of the source."""
        return options

    def differs_while_saving(self) -> bool:
        """Whether the session that saves it computes differently from a plain one."""
        return self.main_provider.description.differs_while_saving

    def may_rewrite(self) -> bool:
        """Whether the saved graph's nodes may be rearranged to make it load faster."""
        return False

    def tolerance(self) -> float:
        """The relative difference between two plain sessions, beyond that between two runs."""
        return 0.0


class Graph(Kind):
    """The graph that ORT saves after all optimization, with its weights in mappable files."""

    name = "graph"
    compiles = False
    shares_tensors = True

    def key_suffix(self, model: Model) -> str:
        # Where the graph is only a fallback, it needs another key than the preferred kind.
        return " graph" if self.main_provider.description.kinds[0] != self.name else ""

    def save_options(
        self, options: LoadOptions, folder: str, pack: bool = True
    ) -> Iterator[LoadOptions]:
        options["session_options"]["optimized_model_filepath"] = os.path.join(folder, BUILT_GRAPH)
        external = "session.optimized_model_external_initializers"
        # ORT cannot save the packed form of every weight, such as a sparse one.
        can_pack = (
            self.main_provider.release >= FIRST_WITH_SAVED_PREPACKING
            and not self.main_provider.description.accelerated
        )
        for packed in ("1", "0") if pack and can_pack else ("0",):
            entries = options["config_entries"] | {
                f"{external}_file_name": BUILT_DATA,
                f"{external}_min_size_in_bytes": str(MIN_EXTERNAL_BYTES),
                "session.save_external_prepacked_constant_initializers": packed,
            }
            yield options | {"config_entries": entries}
        # Up to 1.22, ORT cannot save strings or some nested branches with a data file. The last
        # resort saves everything inline, and ``model/datafile.py`` then moves the weights out.
        yield options

    def is_last_resort(self, options: LoadOptions) -> bool:
        return BUILT_DATA not in options["config_entries"].values()

    def for_loading(self, options: LoadOptions, folder: str) -> LoadOptions:
        options["session_options"][LEVEL] = 0
        return self.for_speed(options)

    def for_speed(self, options: LoadOptions) -> LoadOptions:
        attributes = options["session_options"]
        options["config_entries"].setdefault("session.prepack.enable_parallel", "1")
        # ORT's slow planning of buffer reuse can be skipped if the arena is on, because the arena
        # reuses buffers as they are freed.
        has_arena = attributes.get("enable_cpu_mem_arena", True)
        if (
            self.main_provider.release < FIRST_WITH_FAST_PLANNER
            and has_arena
            and not self.main_provider.description.accelerated
        ):
            attributes.setdefault("enable_mem_reuse", False)
        return options

    def may_rewrite(self) -> bool:
        return not self.main_provider.description.accelerated

    def tolerance(self) -> float:
        # Each GPU session chooses its kernels by timing them, and some have a 10-bit mantissa.
        return 2**-9 if self.main_provider.description.accelerated else 0.0


class PortableGraph(Graph):
    """A graph without the optimizations that depend on the CPU, which each load then applies."""

    def save_options(
        self, options: LoadOptions, folder: str, pack: bool = True
    ) -> Iterator[LoadOptions]:
        options["session_options"][LEVEL] = min(_level(options), LAST_PORTABLE_LEVEL)
        return super().save_options(options, folder, pack=False)

    def for_loading(self, options: LoadOptions, folder: str) -> LoadOptions:
        if _level(options) <= LAST_PORTABLE_LEVEL:
            return super().for_loading(options, folder)
        return self.for_speed(options)

    def differs_while_saving(self) -> bool:
        return True


class Context(Kind):
    """An EPContext model: the provider's compiled blob, and the nodes that it leaves to the CPU."""

    name = "context"

    def suits(self, model: Model, options: LoadOptions) -> bool:
        found = {*model.traits, *self.main_provider.options_in(options)}
        return found.isdisjoint(self.main_provider.description.no_context)

    def save_options(
        self, options: LoadOptions, folder: str, pack: bool = True
    ) -> Iterator[LoadOptions]:
        graph, description = os.path.join(folder, BUILT_GRAPH), self.main_provider.description
        options["config_entries"] |= {
            "ep.context_enable": "1",
            "ep.context_file_path": graph,
            "ep.context_embed_mode": str(int(description.embeds_context)),
            "ep.context_model_external_initializers_file_name": BUILT_DATA,
        }
        paths = {"graph": graph, "scratch": os.path.join(os.path.dirname(folder), "provider")}
        yield self.main_provider.add_options(options, description.context_options, **paths)


class Folder(Kind):
    """The provider's own cache folder, filled from one model's content only."""

    name = "folder"
    loads_source = True

    def key_suffix(self, model: Model) -> str:
        # The provider finds its cache entries by names, so the key must cover those names too.
        names = {"path": model.path, "name": os.path.basename(model.path)}
        return f" {model.layout} {names.get(self.main_provider.description.finds_by, '')}"

    def save_options(
        self, options: LoadOptions, folder: str, pack: bool = True
    ) -> Iterator[LoadOptions]:
        yield self.for_loading(options, folder)

    def for_loading(self, options: LoadOptions, folder: str) -> LoadOptions:
        templates = self.main_provider.description.folder_options
        return self.main_provider.add_options(
            options, templates, cache=os.path.join(folder, EP_CACHE)
        )


def _level(options: LoadOptions) -> int:
    return int(options["session_options"].get(LEVEL, ENABLE_ALL))


KINDS: dict[str, type[Kind]] = {kind.name: kind for kind in (Graph, Context, Folder)}
