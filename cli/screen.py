"""Laying out `ortcache status`, so that it fits on one screen with the problems first.

This module does not import typer, so that ``main.py`` can answer a plain `status` quickly.
"""

import math
import shutil
import sys
import time
from collections.abc import Iterator
from typing import Any

from ortcache import host
from ortcache._common.protocol import SKIPPED
from ortcache.cli import control
from ortcache.cli.layout import Row, fitted
from ortcache.cli.output import badge, emit, label, line, short_path, watched_as
from ortcache.config.units import format_duration, format_size, plural

FOLDERS_SHOWN = 3
MIN_MODELS_SHOWN = 2
REASON_LINES = 3
REFRESH_SECONDS = 1.0


def show(everything: bool, as_json: bool, live: bool = False) -> None:
    while True:
        columns, height = shutil.get_terminal_size()
        found = control.status(None if everything or as_json else height)
        if as_json:
            emit(found)
        else:
            width = columns if sys.stdout.isatty() and not everything else None
            rows = _rows(found, None if everything else height - 2, width)
            clear = "\x1b[H\x1b[J" if live and host.is_terminal(sys.stdout) else ""
            print(clear + "\n".join(line(*row) for row in rows), flush=True)
        if not live:
            return
        time.sleep(REFRESH_SECONDS)


def _rows(found: dict[str, Any], height: int | None, width: int | None) -> list[Row]:
    """Return the summary, and as many models as fit. A size of None means no limit."""
    top = [*_daemon(found), *_enabled(found["enabled"], height)]
    top += (*_watched(found["watched"], height), *_figures(found))
    rows = [one for row in top for one in fitted(row, width, REASON_LINES)]
    running = {build["path"] for build in found["builds"]["running"]}
    listed: list[Row] = [
        [
            badge("download" if b.get("download") else "building"),
            short_path(b["path"]),
            (f"  {b['recipe']}, {b['doing']}, {format_duration(b['seconds'])}", "dim"),
        ]
        for b in found["builds"]["running"]
    ]
    listed += [
        [
            badge("skipped" if model.get("skipped") else model["state"]),
            short_path(model["path"]),
            (f"  {model['reason']}" if model["reason"] else "", "dim"),
        ]
        for model in found["models"]
        if model["path"] not in running
    ]
    total = max(sum(found["totals"].values()), len(listed))
    room = math.inf if height is None else height - len(rows) - 1
    lines: list[Row] = []
    shown = 0
    for row in listed:
        pieces = fitted(row, width, REASON_LINES)
        footer_lines = 1 if shown + 1 < total else 0
        if shown >= MIN_MODELS_SHOWN and len(lines) + len(pieces) + footer_lines > room:
            break
        lines += pieces
        shown += 1
    if shown < total:
        lines.append([(f"and {total - shown:,} more; `ortcache status --all` lists them", "dim")])
    return [*rows, [], *lines] if lines else rows


def _daemon(found: dict[str, Any]) -> Iterator[Row]:
    daemon = found["daemon"]
    if daemon["running"] and "started" not in daemon:
        process = f", process {daemon['pid']}" if daemon["pid"] else ""
        yield [
            label("daemon"),
            ("busy", "yellow"),
            f"{process}; these figures are as last saved",
        ]
    elif daemon["running"]:
        uptime = format_duration(round(time.time() - daemon["started"]))
        yield [label("daemon"), ("running", "green"), f" for {uptime}, process {daemon['pid']}"]
    else:
        yield [
            label("daemon"),
            ("not running", "yellow"),
            "; any lookup or `ortcache daemon start` starts it",
        ]
    for problem in daemon["problems"]:
        yield [label(""), (problem, "red")]
    for text in daemon.get("mended", ()):
        yield [label("mended"), (text, "yellow")]
    if remote := found["remote"]:
        yield [label("remote"), remote["url"], "" if remote["upload"] else " (only `push` uploads)"]
        if remote["problem"]:
            yield [label(""), (remote["problem"], "red")]


def _enabled(environments: list[dict[str, str]], height: int | None) -> Iterator[Row]:
    shown = environments if height is None else environments[:FOLDERS_SHOWN]
    for i, environment in enumerate(shown):
        yield [label("" if i else "enabled"), short_path(environment["path"])]
    if len(environments) > len(shown):
        yield [label(""), (f"and {len(environments) - len(shown)} more", "dim")]


def _watched(roots: list[dict[str, Any]], height: int | None) -> Iterator[Row]:
    if not roots:
        yield [label("watching"), "nothing; `ortcache watch DIR` builds a folder's models ahead"]
    shown = sorted(roots, key=lambda root: not root["problem"])
    if height is not None:
        shown = shown[:FOLDERS_SHOWN]
    for i, root in enumerate(shown):
        trouble = f"  degraded: {root['problem']}" if root["problem"] else ""
        yield [
            label("" if i else "watching"),
            short_path(root["path"]),
            (trouble, "yellow"),
            (f"  {watched_as(root)}", "dim"),
        ]
    if len(roots) > len(shown):
        yield [label(""), (f"and {len(roots) - len(shown)} more", "dim")]


def _figures(found: dict[str, Any]) -> Iterator[Row]:
    counters, store = found["counters"], found["store"]
    reasons = dict(sorted(found["miss_reasons"].items(), key=lambda item: -item[1]))
    # Loading these plainly is the best that can be done, so they are no misses to a person.
    skipped = {kind: reasons.pop(kind) for kind in SKIPPED if kind in reasons}
    hits, misses = counters["hits"], counters["misses"] - sum(skipped.values())
    share = f"{store['bytes'] / store['max_bytes']:.0%}"
    rest = found.get("overhead_bytes", 0)
    shared = found.get("unshared_bytes", 0) - store["bytes"]
    used = f"{format_size(store['bytes'])} of {format_size(store['max_bytes'])} ({share})"
    other = f"; the index, logs and copied models take {format_size(rest)}"
    yield [
        label("store"),
        f"{used} in {plural(store['artifacts'], 'artifact')}",
        f"; sharing saves {format_size(shared)}" if shared > 0 else "",
        other if rest > store["max_bytes"] / 100 else "",
    ]
    if hits or misses:
        saved = format_duration(found["seconds_saved"])
        yield [
            label("hits"),
            f"{hits:,} of {plural(hits + misses, 'lookup')} ({hits / (hits + misses):.0%})",
            f", {saved} saved",
        ]
    work = {
        "built": "builds",
        "failed": "build_failures",
        "restamped": "restamps",
        "downloaded": "downloads",
        "uploaded": "uploads",
        "evicted": "evictions",
    }
    done = {word: counters[name] for word, name in work.items()} | {
        "queued": found["builds"]["queued"]
    }
    models = found["totals"] | {"skipped": found.get("skipped_models", 0)}
    models["bypassed"] = models.get("bypassed", 0) - models["skipped"]
    tallies = {"misses": reasons, "skipped": skipped, "builds": done, "models": models}
    for name, counts in tallies.items():
        if any(counts.values()):
            yield [label(name), ", ".join(f"{n:,} {word}" for word, n in counts.items() if n)]
