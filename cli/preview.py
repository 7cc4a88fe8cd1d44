"""`watch --dry-run`, which lists what would be built. It needs no daemon, and stores nothing."""

import os

from ortcache._common.protocol import OrtcacheError
from ortcache.cli import control
from ortcache.cli.output import badge, emit, say, short_path
from ortcache.config.units import format_size, plural


def show(
    folders: list[str], globs: dict[str, list[str]], recipe: str | None, as_json: bool
) -> None:
    from ortcache import model as library
    from ortcache.compiler import footprint
    from ortcache.config import reading
    from ortcache.daemon.watch.tree import Tree

    settings, paths = reading.load(), set[str]()
    if recipe:
        settings.recipe(recipe)  # raises if there is no such recipe
    watched = {root["path"]: root for root in control.status(limit=0)["watched"]}
    stored = {row["path"] for row in control.listing() if row["current"]}
    for folder in folders:
        own = {name: watched.get(folder, {}).get(name, ()) for name in ("include", "exclude")}
        if not os.path.isdir(folder):
            raise OrtcacheError(f"{folder} is not a folder")
        paths.update(Tree(folder, settings.watch, **own | globs).models())
    # The likely size of an artifact, for each distinct pair of structure and weights.
    contents: dict[tuple[str, str], int] = {}
    for path in sorted(paths):
        try:
            found = library.inspect(path)
        except library.ModelError as error:
            state, size, reason = "invalid", 0, str(error)
        else:
            size = footprint.likely_artifact(os.path.getsize(path) + sum(found.data_files.values()))
            is_copy = (found.structure, found.weights) in contents
            contents.setdefault((found.structure, found.weights), size)
            state, reason = "pending", "a copy, which shares the build" if is_copy else ""
            if path in stored:
                reason = "it has an artifact, which may do"
        if as_json:
            emit({"path": path, "state": state, "bytes": size, "reason": reason or None})
        else:
            first = badge(state) if state == "invalid" else f"{format_size(size):>7}  "
            say(first, short_path(path), (f"  {reason}" if reason else "", "dim"))
    if not as_json:
        total, cap = sum(contents.values()), settings.store.max_size
        summary = f"would build {plural(len(contents), 'model')}, about {format_size(total)}"
        if total > cap:
            summary += f"; store.max_size is {format_size(cap)}, so not all would stay"
        say(summary)
