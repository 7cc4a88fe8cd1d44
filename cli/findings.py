"""The checks of `ortcache doctor`, which ``config.py`` prints.

Each check examines one part of the set-up and produces findings. None of them changes the user's
store or starts its daemon.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ortcache import host
from ortcache._common import VERSION, bundle_format, defects, paths
from ortcache._common.protocol import OrtcacheError
from ortcache._common.signature import signature
from ortcache.cli import control, elf_check, handover
from ortcache.compiler.ask import interpreter, parse
from ortcache.config import reading
from ortcache.config.names import short_name
from ortcache.config.settings import Settings
from ortcache.config.units import format_size, plural
from ortcache.daemon.watch.tree import Tree
from ortcache.store import enabled
from ortcache.store.index import Index
from ortcache.store.paths import StorePaths
from ortcache.workers.process import Pool, WorkerError, WorkerGroup

# These distributions all install the package ``onnxruntime``, so an environment may have only one.
_ORT_DISTRIBUTIONS = {
    f"onnxruntime{suffix}"
    for suffix in ("", "_gpu", "_openvino", "_qnn", "_migraphx", "_rocm", "_directml")
}
# doctor warns when the watched folders need more than this share of the user's inotify watches.
_WATCH_LIMIT_SHARE = 0.8


@dataclass(frozen=True)
class Finding:
    """One line of doctor's output. ``check`` names the part of the set-up that it is about."""

    check: str
    level: Literal["ok", "warning", "error"]
    text: str
    remedy: str | None = None


def examine(program: str | None = None) -> Iterator[Finding]:
    """Run all checks. ``program`` is a native app that the user wants `run` to serve."""
    yield from _native(program)
    yield from map(_bundle, bundle_format.folders())
    if unusable := control.foreign_store():
        yield Finding("permissions", "error", unusable, paths.NO_STORE_HINT)
        return
    store = StorePaths()
    try:
        settings, status = reading.load(), control.status(limit=0)
    except OrtcacheError as error:
        yield Finding("settings", "error", str(error), error.hint or "correct it")
        return
    file = paths.config_file()
    yield Finding(
        "settings", "ok", file if os.path.exists(file) else f"the defaults; there is no {file}"
    )
    yield from _daemon(status)
    yield from _privacy(store)
    for text, remedy in host.store_warnings(str(store.root)):
        yield Finding("store", "warning", text, remedy)
    yield _disk(store, settings, stored_bytes=status["store"]["bytes"])
    yield _building(store)
    yield from _enabled(store)
    yield from _watching(status, settings)
    index = control.stored_index(problems=[])
    yield from _interpreters(index, settings)
    yield from _unused_recipes(index)


def _native(program: str | None) -> Iterator[Finding]:
    """Check that `run` can serve native apps, and this program in particular."""
    if problem := handover.native_problem():
        remedy = elf_check.EMBED
        if "compiler" in problem:
            remedy = "install a C compiler, and then ortcache again"
        text = f"`run` serves only Python apps: {problem}"
        if host.HAS_NATIVE_LIBRARY:
            yield Finding("native apps", "warning", text, remedy)
        else:
            yield Finding("native apps", "ok", text)
    else:
        yield Finding("native apps", "ok", "`run` serves those that load libonnxruntime")
    if program and not host.HAS_NATIVE_LIBRARY:
        yield Finding(
            "program", "warning", f"{program} is served only if it runs Python", elf_check.PROTOCOL
        )
    elif program and (problem := elf_check.obstacle(program)):
        yield Finding("program", "error", f"{program} is out of reach: {problem}", elf_check.EMBED)
    elif program:
        yield Finding("program", "ok", f"`run` can serve {program} if it loads libonnxruntime")


def _bundle(folder: str) -> Finding:
    try:
        count = len(bundle_format.entry_names(folder))
    except bundle_format.Unfit as error:
        remedy = f"correct {paths.BUNDLE}, or run `ortcache export` again"
        return Finding("bundle", "error", f"{folder}: {error}", remedy)
    text = f"{folder} has entries for {plural(count, 'request')}; `ortcache verify DIR` checks them"
    return Finding("bundle", "ok", text)


def _daemon(status: dict[str, Any]) -> Iterator[Finding]:
    daemon, restart = status["daemon"], "run `ortcache daemon restart`"
    # A daemon in another container or on another host holds the lock, but has no process id here.
    is_elsewhere = daemon["running"] and not daemon["pid"]
    for problem in daemon["problems"]:
        remedy = "set ORTCACHE_DIR, or stop that daemon where it runs" if is_elsewhere else restart
        yield Finding("daemon", "error", problem, remedy)
    if "version" not in daemon:  # no daemon answered
        if not daemon["problems"]:
            remedy = "any lookup starts it; `ortcache daemon install` keeps it running"
            yield Finding(
                "daemon", "warning", "it is not running, so nothing is built ahead", remedy
            )
        return
    yield Finding("daemon", "ok", f"process {daemon['pid']} answers on {daemon['socket']}")
    for text in daemon.get("inherited", ()):
        yield Finding("daemon", "warning", f"it kept {text} of the app that started it", restart)
    if failure := daemon.get("internal_failure"):
        remedy = f"{restart} outside any sandbox, and report it if that does not help"
        yield Finding("daemon", "error", f"its latest build failed: {failure}", remedy)
    for text in daemon.get("mended", ()):
        yield Finding("mended", "warning", text, "if this happens again, check the disk")
    if daemon["version"] != VERSION:
        yield Finding(
            "daemon", "warning", f"it is {daemon['version']}, and this is {VERSION}", restart
        )
    if daemon["settings"] != paths.config_file():
        yield Finding(
            "daemon", "warning", f"it reads other settings: {daemon['settings']}", restart
        )
    if (remote := status["remote"]) and remote["problem"]:
        yield Finding(
            "remote",
            "warning",
            remote["problem"],
            "check the URL, the credentials and the signing keys, then try `ortcache pull`",
        )


def _privacy(store: StorePaths) -> Iterator[Finding]:
    """Check that no other user has access to the store or the socket."""
    parts = {host.real_path(str(store.root)), *host.socket_parts(store.socket)}
    exposed = sorted(part for part in parts if os.path.exists(part) and not host.is_private(part))
    for part in exposed:
        yield Finding(
            "permissions",
            "error",
            f"{part} is not this user's alone",
            f"run `{host.how_to_make_private(part)}`, or choose another ORTCACHE_DIR",
        )
    if not exposed:
        yield Finding("permissions", "ok", "the store and the socket are this user's alone")


def _disk(store: StorePaths, settings: Settings, *, stored_bytes: int) -> Finding:
    existing = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    total, _, free = shutil.disk_usage(existing)
    text = f"{format_size(free)} free, {format_size(stored_bytes)} stored"
    if free > settings.store.floor(total):
        return Finding("disk", "ok", text)
    return Finding(
        "disk",
        "error",
        f"{text}; below store.min_free nothing is built",
        "free some space, or move ORTCACHE_DIR",
    )


def _building(store: StorePaths) -> Finding:
    """Check that the store is writable, and that ``selftest.py`` can cache a tiny model."""
    try:
        store.check()
    except OrtcacheError as error:
        return Finding("build", "error", str(error), error.hint)
    if unwritable := store.unwritable_folders():
        text = f"{unwritable[0]} is not a folder that this user can write"
        return Finding("build", "error", text, "correct its owner and mode, or remove it")
    command = [sys.executable, "-P", "-m", "ortcache.cli.selftest"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode == 0:
        return Finding("build", "ok", "a tiny model was built, loaded from the cache, and run")
    cause = f"the test {host.describe_exit(done.returncode)}"
    if done.returncode == 1:
        cause = done.stderr.strip().rpartition("\n")[2] or cause
    remedy = "nothing is cached until that is fixed; report it if the cause is in ortcache"
    return Finding("build", "error", f"a tiny model could not be cached: {cause}", remedy)


def _enabled(store: StorePaths) -> Iterator[Finding]:
    """Check that each enabled environment that still exists finds an ortcache."""
    # The hook has its defaults once it has found the installation.
    code = f"import ortcache, sys; sys.exit(not sys.modules['{paths.HOOK}'].defaults)"
    for one in enabled.read(str(store.root)):
        if not os.path.exists(one.python):
            continue
        command = [one.python, "-I", "-c", code]
        if subprocess.run(command, capture_output=True, check=False).returncode == 0:
            yield Finding("enabled", "ok", one.prefix)
            continue
        cause = (
            "no longer finds ortcache"
            if one.has_hook()
            else "was created again, and is no longer enabled"
        )
        remedy = f"run `ortcache enable {host.quoted(one.prefix)}` again, or `disable` it"
        yield Finding("enabled", "warning", f"{one.prefix} {cause}", remedy)


def _watching(status: dict[str, Any], settings: Settings) -> Iterator[Finding]:
    """Check each watched folder, and the system's limit on the number of watches."""
    folders = 0
    for root in status["watched"]:
        include, exclude = root.get("include", ()), root.get("exclude", ())
        tree = Tree(root["path"], settings.watch, include=include, exclude=exclude)
        if not os.path.isdir(root["path"]):
            yield Finding(
                "watching",
                "warning",
                f"{root['path']} does not exist",
                f"run `ortcache unwatch {host.quoted(root['path'])}` if it is gone for good",
            )
        elif root["problem"]:
            yield Finding(
                "watching",
                "warning",
                f"{root['path']}: {root['problem']}",
                "lookups stay right; only building ahead comes later",
            )
        elif next(tree.models(), None) is None:
            yield Finding(
                "watching",
                "warning",
                f"{root['path']} holds no model",
                "check watch.include and watch.exclude",
            )
        folders += _count_folders(tree)
    limit = host.watch_limit()
    if limit is not None and folders:
        text = f"{plural(folders, 'folder')} to watch, of at most {limit:,} for this user"
        if folders > limit * _WATCH_LIMIT_SHARE:
            yield Finding(
                "watch limit",
                "warning",
                text,
                "raise the sysctl fs.inotify.max_user_watches, or watch less",
            )
        else:
            yield Finding("watch limit", "ok", text)


def _count_folders(tree: Tree) -> int:
    entered = []

    def enter(folder: str) -> bool:
        entered.append(folder)
        return True

    for _ in tree.models(enter=enter):
        pass
    return len(entered)


def _requests_by_interpreter(
    index: Index, settings: Settings
) -> dict[tuple[str, str | None], dict[str, Any]]:
    """Return a request for each interpreter that doctor should check.

    The keys include PYTHONPATH, with which one interpreter may find a different onnxruntime.
    """
    requests: dict[tuple[str, str | None], dict[str, Any]] = {(sys.executable, None): {}}
    for recipe in settings.recipes.values():
        if recipe.python:
            requests[recipe.python, None] = {}
    watched_ids = {
        request_id
        for demand in index.demands
        for request_id, subscription in demand.wants.items()
        if subscription.watched
    }
    for request in index.asks:
        python = request.body.get("python")
        # An app's environment may have been temporary, as under `uv run`. So a missing interpreter
        # is reported only if a watched folder needs it.
        if python and (request.id in watched_ids or os.path.exists(python)):
            requests[python, request.body.get("env", {}).get("PYTHONPATH")] = request.body
    return requests


def _interpreters(index: Index, settings: Settings) -> Iterator[Finding]:
    """Check that each interpreter has a working onnxruntime, and no conflicting packages."""
    for (python, _), request in _requests_by_interpreter(index, settings).items():
        try:
            found = WorkerGroup(Pool(), urgent=True).probe(
                interpreter(parse({**request, "python": python}))
            )
        except WorkerError as error:
            yield Finding(
                "interpreter",
                "warning",
                f"{python}: {error}",
                "install onnxruntime there, or stop naming it",
            )
            continue
        runtime = found["runtime"]
        providers = ", ".join(map(short_name, runtime["providers"]))
        yield Finding(
            "interpreter",
            "ok",
            f"{python}: {runtime['package']} {runtime['version']} with {providers}",
        )
        yield from _defects(index, python, runtime)
        site = Path(runtime["folder"]).parent
        installed = {path.name.partition("-")[0] for path in site.glob("*.dist-info")}
        if {"ortcache", "ortcache_client"} <= installed:
            yield Finding(
                "interpreter",
                "error",
                f"{python} has both ortcache and ortcache-client, which share files",
                "uninstall both, then install the one that it needs",
            )
        distributions = sorted(installed & _ORT_DISTRIBUTIONS)
        if len(distributions) > 1:
            yield Finding(
                "interpreter",
                "error",
                f"{python} has {' and '.join(distributions)}, which overwrite each other",
                "keep one, and install ortcache-client there in place of ortcache",
            )


def _defects(index: Index, python: str, runtime: dict[str, Any]) -> Iterator[Finding]:
    """Report the providers that failed the daemon's probe with a tiny model.

    A probe counts only if this onnxruntime has not changed since. A defect that is known from the
    installed files is reported in their place, unless a probe has succeeded.
    """
    installation = list(signature(f"{runtime['folder']}/capi") or ())
    probes = [probe.body for probe in index.probes if probe.body.get("of") == installation]
    problems = {str(probe["problem"]) for probe in probes if "problem" in probe}
    known = defects.suspected(runtime["folder"], runtime["providers"])
    if known and not any(probe.get("kinds") for probe in probes):
        problems = {known}
    for problem in sorted(problems):
        remedy = "upgrade or reinstall the provider, then run `ortcache build`"
        if problem == known:  # its text ends with its own remedy
            problem, _, remedy = problem.partition("; ")
        yield Finding("provider", "error", f"{python}: {problem}", remedy)


def _unused_recipes(index: Index) -> Iterator[Finding]:
    """Warn of recipes that are built for a watched folder, but that no app has ever hit."""
    built_plans = {
        subscription.plan
        for demand in index.demands
        for subscription in demand.wants.values()
        if subscription.watched and any(map(index.artifacts.get, subscription.keys))
    }
    for name in sorted(built_plans):
        if (plan := index.plans.get(name)) and not plan.body.get("hit"):
            recipe = f"{plan.body['label']} under {plan.body['toolchain.onnxruntime']}"
            remedy = "watch with the app's --python and --provider, which `ortcache explain` shows"
            yield Finding("recipes", "warning", f"no app has hit the builds for {recipe}", remedy)
