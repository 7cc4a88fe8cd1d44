"""Laying out `ortcache status`, so that it fits on one screen with the problems first.

This module does not import typer, so that ``main.py`` can answer a plain `status` quickly.
"""

import math
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import Any

from ortcache import host
from ortcache._common.protocol import SKIPPED, printable
from ortcache.cli import control
from ortcache.cli.output import Part, badge, emit, label, line, short_path, watched_as
from ortcache.config.units import format_duration, format_size, plural

FOLDERS_SHOWN = 3
MIN_MODELS_SHOWN = 2
REASON_LINES = 3
REFRESH_SECONDS = 1.0

Row = list[Part]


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
    top = (*_daemon(found), *_watched(found["watched"], height), *_figures(found))
    rows = [one for row in top for one in _fitted(row, width)]
    running = {build["path"] for build in found["builds"]["running"]}
    listed: list[Row] = [
        [
            badge("building"),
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
        fitted = _fitted(row, width)
        footer_lines = 1 if shown + 1 < total else 0
        if shown >= MIN_MODELS_SHOWN and len(lines) + len(fitted) + footer_lines > room:
            break
        lines += fitted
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
        yield [label("remote"), remote["url"], "" if remote["upload"] else " (read-only)"]
        if remote["problem"]:
            yield [label(""), (remote["problem"], "red")]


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


def _fitted(row: Row, width: int | None) -> list[Row]:
    """Fit a row to the width: cut a long path at its start, and wrap the rest below it."""
    parts = [(part, "") if isinstance(part, str) else part for part in row]
    parts = [(printable(text), style) for text, style in parts if text]
    if width is None or sum(len(text) for text, _ in parts) <= width:
        return [row]
    first, rest = list[Part](parts[:1]), parts[1:]
    indent = len(parts[0][0])
    room = max(width - indent, 10)
    if rest and not rest[0][1] and {"/", os.sep} & set(rest[0][0]):
        path = rest.pop(0)[0]
        first.append(path if len(path) <= room else "…" + path[1 - room :])
    text, style = "".join(text for text, _ in rest).strip(), rest[0][1] if rest else ""
    lines = textwrap.wrap(text, room, break_on_hyphens=False)
    if len(lines) > REASON_LINES:
        # Keep the end of a long reason, since that is where ORT states the cause.
        lines[REASON_LINES - 1 :] = ["…" + text[1 - room :]]
    if len(first) == 1 and lines:
        first.append((lines.pop(0), style))
    below: list[Row] = [[" " * indent, (one, style)] for one in lines]
    return [first, *below]
