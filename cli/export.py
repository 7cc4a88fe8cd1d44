"""The `export` command.

The daemon builds each artifact and says which requests it serves. This process then writes the
bundle, with the user's own rights and view of the file system.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ortcache import host
from ortcache._bookkeeping import holds
from ortcache._common import bundle_format, bundle_index, content
from ortcache._common.messages import LookupReply
from ortcache._common.protocol import OrtcacheError, miss
from ortcache._resolvers import connection
from ortcache._resolvers.daemon import call_about_model
from ortcache.cli import arguments
from ortcache.cli.arguments import Json, Options, Paths, Providers, Python, Recipe
from ortcache.cli.output import complain, emit, progress, remark, say, served_for, short_path
from ortcache.config.units import format_duration, format_size

if TYPE_CHECKING:
    from ortcache.store.bundles import Writer

Reply = dict[str, Any]
Report = Callable[[str], None]

# Sessions pass an entry by if it is slower than a plain load by both of these.
SLOWER_FACTOR, SLOWER_SECONDS = 1.1, 0.05
TIED_TO_CPU = "its provider, options or float16 operators tie it to CPUs like this one"


class _TimedDigests(content.Digests):
    """For one model. The CPU time that hashing it takes here, it takes in each session too."""

    cpu_seconds = 0.0

    def of(self, sources: Iterable["content.Source"]) -> dict["content.Source", list[str]]:
        before, found = time.process_time(), super().of(sources)
        self.cpu_seconds += time.process_time() - before
        return found


def export(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A bundle to add to, or a new or empty folder.")
    ],
    paths: Paths,
    provider: Providers = None,
    option: Options = None,
    recipe: Recipe = None,
    python: Python = None,
    apps: Annotated[
        bool,
        typer.Option(
            help="Also export the configurations with which apps have loaded these models."
        ),
    ] = True,
    portable: Annotated[
        bool,
        typer.Option(
            "--portable", help="Serve any CPU of this architecture, with a somewhat slower load."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a bundle: a folder of artifacts that serves apps read-only and with no daemon.

    It builds or downloads what is missing. The bundle gets an entry for the configuration that you
    give, and one for each with which an app has loaded the model. App configurations that cannot be
    cached are skipped, with a warning.

    It exits with 1 if your configuration fails or bypasses the cache for any model. A model that
    needs an app's custom operators is no error if that app's configuration was exported.

    Example: ortcache export /bundle /models --python app/.venv
    """
    from ortcache.store import bundles

    own_request = arguments.way(paths, provider, option, recipe, python)
    added = {"portable": True} if portable else {}
    root, models, failures = arguments.path(folder), arguments.models(paths), 0
    for path in models:
        if not os.path.isfile(path):
            raise OrtcacheError(f"{path} is no file")
        if any((parent / bundle_format.MARKER).exists() for parent in Path(path).parents[:2]):
            raise OrtcacheError(f"{path} is part of a bundle", "name the models themselves")
    with bundles.writing(root) as writer:
        for number, path in enumerate(models, 1):
            label = f"[{number}/{len(models)}] {short_path(path)}"
            requests = _requests(path, own_request, include_apps=apps)
            reported = set()
            results = list(_export_each(writer, path, requests, added, label))
            # A model with custom operators loads only for an app that registers their library.
            is_for_apps = not (provider or option or recipe) and any(
                request.get("custom_ops") and result["state"] == "hit"
                for request, result in results
            )
            for request, result in results:
                is_own = request is own_request
                if is_own and result["state"] != "hit":
                    if is_for_apps:
                        continue
                    failures += 1
                # Several requests may lead to the same entry, or fail for the same reason.
                outcome = str(result.get("entry") or result["reason"])
                if outcome not in reported:
                    reported.add(outcome)
                    _report(root, result, app_request=None if is_own else request, as_json=as_json)
        for entry in writer.incomplete_entries():
            remark(
                ("export again: ", "yellow"),
                f"the entry of {entry['name']} for {served_for(entry)} shared a damaged tensor, "
                "and no longer serves",
            )
    raise typer.Exit(bool(failures))


def _requests(path: str, own_request: Reply, include_apps: bool) -> Iterator[Reply]:
    """Yield the command's own request, and then those with which apps have loaded the model."""
    yield own_request
    # Only after that export does the daemon know the model's content, and so its copies.
    if include_apps:
        yield from connection.call("ways", {"path": path})["asks"]


def _export_each(
    writer: "Writer", path: str, requests: Iterable[Reply], added: Reply, label: str
) -> Iterator[tuple[Reply, Reply]]:
    """Yield each request with the result of its export. ``added`` has further fields for it."""
    digests = _TimedDigests()
    for request in requests:
        before = writer.added_bytes
        with progress(label) as report:
            result = _export_with_repair(writer, path, request | added, digests, report)
            why = TIED_TO_CPU
            if added and result["state"] != "hit":
                why, result = (
                    result["reason"],
                    _export_with_repair(writer, path, request, digests, report),
                )
        if added and result["state"] == "hit" and _is_tied_to_cpu(result["entry"]):
            result["not_portable"] = why
        yield request, result | {"path": path, "added_bytes": writer.added_bytes - before}


def _is_tied_to_cpu(entry: Reply) -> bool:
    return "" not in entry["rules"]["cpu"]


def _export_with_repair(
    writer: "Writer", path: str, request: Reply, digests: _TimedDigests, report: Report
) -> Reply:
    """If the stored artifact is damaged, have the daemon remove it, and try once more."""
    from ortcache.store.integrity import DamagedFile

    try:
        return _export(writer, path, request, digests, report)
    except DamagedFile as error:
        remark(("repairing ", "yellow"), f"{short_path(path)}: {error}")
    connection.call("verify", progress=report)
    try:
        return _export(writer, path, request, digests, report)
    except DamagedFile as error:
        return {**miss(str(error), "failed"), "hint": error.hint}


def _export(
    writer: "Writer", path: str, request: Reply, digests: _TimedDigests, report: Report
) -> Reply:
    from ortcache.compiler import portable
    from ortcache.store import bundles, integrity

    params = {"path": path, "ask": request, "wait": True, "remote_env": arguments.remote_env()}
    # Only the command's own request is strict, and only that one retries a build that failed.
    reply = call_about_model("export", params | {"retry": "strict" in request}, report)
    if reply["state"] != "hit":
        return {**reply}
    artifact = bundles.Stored(
        folder=Path(reply["folder"]), graph=str(reply["artifact"]), places=reply["places"]
    )
    try:
        with _protected_from_gc(reply):
            report("hashing")
            model, *data = (name for name, _ in reply["source"])
            source = bundles.source([model, *data], digests)
            clues = bundle_index.content_clues(model, data, digests)
            description = reply["entry"] | {"name": os.path.basename(path), "source": source}
            if "portable" in description["request"]:
                with integrity.reading(artifact.graph):
                    graph = Path(artifact.graph).read_bytes()
                description = portable.for_any_cpu(description, graph)
            if reason := _why_slower(reply, source, digests.cpu_seconds):
                description["slower"] = True
            report("copying")
            entry = writer.copy(description, artifact, clues)
            # The same answer again proves that the model that was hashed is the one that was built.
            if call_about_model("export", params, report).get("files") != reply["files"]:
                raise content.Changed(path)
    except content.Changed:
        return {**miss("it or its artifact changed during the export", "failed")}
    writer.commit(entry, clues)
    return {"state": "hit", "entry": entry, "reason": reason}


def _why_slower(hit: LookupReply, source: list[Reply], hashing_seconds: float) -> str | None:
    """Return the reason for which sessions are to pass this entry by, or None."""
    if (hit["entry"]["recipe"] or {}).get("quantizes"):
        return None  # such a session would get other results
    plain, load = hit["measured"]["plain_seconds"], hit["measured"]["load_seconds"] or 0
    if not hit["measured"]["withheld"]:
        load = min(load, plain)  # any excess is noise, or the error of an estimate
    # A session hashes the model's pieces in threads, while it loads the entry.
    cores, pieces = host.usable_cores(), sum(len(file["sha256"]) for file in source)
    threads = max(1, min(cores, pieces, content.MAX_THREADS))
    seconds = max(load, hashing_seconds / threads, (hashing_seconds + load) / cores)
    if seconds <= max(plain * SLOWER_FACTOR, plain + SLOWER_SECONDS):
        return None
    times = f"{format_duration(seconds)} against {format_duration(plain)}"
    return f"{bundle_format.SLOWER} ({times}), so sessions load the model itself"


@contextlib.contextmanager
def _protected_from_gc(hit: LookupReply) -> Iterator[None]:
    """Hold the artifact as a session does. The hold lasts as long as its holder object lives."""
    holder = set[None]()
    holds.hold([(hit["holds"], hit["folder"])], holder)
    try:
        yield
    finally:
        del holder


def _report(root: str, result: Reply, app_request: Reply | None, as_json: bool) -> None:
    entry, name = result.get("entry"), short_path(result["path"])
    if as_json:
        line = {key: result.get(key) for key in ("path", "state", "reason", "added_bytes")}
        graph = str(Path(root, entry["graph"])) if entry else None
        is_portable = bool(entry and not _is_tied_to_cpu(entry))
        emit(line | {"artifact": graph, "of_app": bool(app_request), "portable": is_portable})
    elif entry:
        verb, notes = "present", served_for(entry)
        if result["added_bytes"]:
            verb, notes = "exported", f"{notes}, {format_size(result['added_bytes'])} added"
        say((f"{verb:<9}", "green"), name, (f"  {notes}", "dim"))
        if result["reason"]:
            remark(("no gain ", "yellow"), f"{name}: {result['reason']}")
        if why := result.get("not_portable"):
            remark(("not portable ", "yellow"), f"{name}: {why}")
    elif app_request:
        app = short_path(app_request.get("library") or app_request.get("python", "an app"))
        remark(("left out ", "yellow"), f"{name} as {app} asked for it: {result['reason']}")
    else:
        complain(f"{name}: {result['reason']}", result.get("hint"))
