"""The `gc` command. The daemon collects in the store, and this process in the shared cache."""

from typing import Annotated, Any

import typer

from ortcache._resolvers import connection
from ortcache.cli.arguments import Json, checked
from ortcache.cli.output import emit, progress, say
from ortcache.config import units
from ortcache.config.units import format_size, plural


def gc(
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Shrink to this size, such as 5G, instead of store.max_size."
        ),
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Also remove what has not been used for this long, such as 30d."
        ),
    ] = None,
    remote: Annotated[
        bool,
        typer.Option("--remote", help="Clean the shared cache, where age counts from the upload."),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Only say what would go.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Free disk space. The daemon also does this by itself.

    It removes artifacts that were quick to build and never loaded, if their model is gone. While
    the store is over its limit, it also evicts those that save least for their size.

    With --remote it needs no daemon, and exits with 1 if the shared cache cannot be reached.

    Example: ortcache gc --max-size 5G --older-than 30d
    """
    params: dict[str, Any] = {"max_size": None, "older_than": None, "dry_run": dry_run}
    if max_size is not None:
        params["max_size"] = checked(units.parse_size, max_size, "--max-size")
    if older_than is not None:
        params["older_than"] = checked(units.parse_duration, older_than, "--older-than")
    result = _collect_remote(params) if remote else connection.call("gc", params)
    if as_json:
        emit(result)
        return
    removed = f"{plural(len(result['removed']), 'artifact')} ({format_size(result['freed_bytes'])})"
    verb = "would remove" if dry_run else "removed"
    say(f"{verb} {removed}, leaving {format_size(result['bytes'])}")
    if result["spared"]:
        spared = plural(result["spared"], "artifact")
        say((f"spared {spared} in use, pinned or just requested", "dim"))


def _collect_remote(params: dict[str, Any]) -> dict[str, Any]:
    from ortcache.config import reading
    from ortcache.store import remote_extra

    if not (settings := reading.load().remote).url:
        raise reading.no_remote()
    with remote_extra.required():
        from ortcache.store import remote_gc
    with progress("shared cache") as report:
        return remote_gc.Collector(settings, report).collect(**params)
