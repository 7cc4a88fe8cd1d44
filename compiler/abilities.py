"""Tests on a tiny model which kinds of artifact a toolchain can save and load again.

This runs before the toolchain's first real compile, which could take many minutes and then turn out
to be useless. It also shows whether a plugin compiles or only has kernels.

The result is stored for the toolchain. Its ``kinds`` lists the kinds that are worth trying, and is
absent if the test was inconclusive. If the list is empty, ``problem`` says why.
"""

from pathlib import Path
from typing import Any

from ortcache._common.messages import LoadOptions
from ortcache.compiler.kinds import BUILT_GRAPH, Kind
from ortcache.compiler.sessions import Sessions
from ortcache.store import artifacts
from ortcache.store.artifacts import EP_CACHE
from ortcache.workers.process import Worker, WorkerError

_REFUSALS = ("refused", "file")


def find(sessions: Sessions, worker: Worker, scratch: Path) -> dict[str, Any]:
    """Try the plan's kinds in order until one works, and return the result to store."""
    plan, source = sessions.plan, str(scratch / "tiny.onnx")
    sessions.workers.run_file_job("write_tiny", path=source)
    problems: list[str] = []
    for number, kind in enumerate(plan.kinds):
        folder = scratch / "tiny" / kind.name / "artifact"
        folder.mkdir(parents=True)
        try:
            problem = _save_and_load(sessions, worker, kind, source, folder)
        except WorkerError as error:
            if error.kind not in _REFUSALS:
                raise
            # The provider does not support the tiny model, or has a bad option. That says nothing
            # about saving, so the real build has to show it.
            if not problems:
                return {}
            problem = str(error)
        if not problem:
            # Later kinds remain as fallbacks, except a saved graph, which is of no use to a
            # provider that compiles.
            rest = [one.name for one in plan.kinds[number + 1 :] if one.compiles]
            return {"kinds": [kind.name, *rest]}
        problems.append(problem)
    return {
        "kinds": [],
        "problem": f"{plan.main_provider.name} cannot load what it saves: {problems[0]}",
    }


def _save_and_load(
    sessions: Sessions, worker: Worker, kind: Kind, source: str, folder: Path
) -> str | None:
    """Return what is wrong with this kind of artifact, or None if it works."""
    if kind.loads_source:
        (folder / EP_CACHE).mkdir()
    save_options = next(kind.save_options(_without_cpu_fallback(sessions), str(folder), pack=False))
    sessions.open(worker, source, save_options)
    saved = artifacts.signatures(folder)
    if not kind.was_saved(saved):
        return "it saves nothing"
    try:
        model = source if kind.loads_source else str(folder / BUILT_GRAPH)
        options = sessions.plan.load_options(kind, str(folder))
        sessions.open(worker, model, options)
    except WorkerError as error:
        if error.kind not in _REFUSALS:
            raise
        return str(error)
    return "it compiles again despite its cache" if artifacts.signatures(folder) != saved else None


def _without_cpu_fallback(sessions: Sessions) -> LoadOptions:
    """Return options with which ORT fails unless the provider takes every node."""
    main_provider, options = sessions.plan.main_provider, sessions.plan.source_options()
    options["config_entries"]["session.disable_cpu_ep_fallback"] = "1"
    return options | {
        "providers": [main_provider.name],
        "provider_options": [main_provider.options_in(options)],
    }
