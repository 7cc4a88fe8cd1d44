"""The commands that request builds: `build`, `watch`, `lookup`, `push` and `pull`."""

import contextlib
import random
import sys
import time
from collections import deque
from typing import Annotated, Any

import typer

from ortcache import host
from ortcache._common import protocol, remedies
from ortcache._common.messages import LookupReply
from ortcache._common.protocol import Unreachable
from ortcache._resolvers import connection
from ortcache._resolvers.daemon import call_about_model
from ortcache.cli import arguments, preview
from ortcache.cli.arguments import Folders, Json, Model, Options, Paths, Providers, Python, Recipe
from ortcache.cli.output import (
    badge,
    complain,
    emit,
    progress,
    remark,
    say,
    say_whole,
    short_path,
    watched_as,
)
from ortcache.config.units import format_duration, format_size, plural


def watch(
    folders: Folders,
    provider: Providers = None,
    option: Options = None,
    recipe: Recipe = None,
    python: Python = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Take only these files, in place of watch.include."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Skip these files and folders.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", "-n", help="Only list what would be built, with its likely size."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Build the models in these folders, now and whenever they change.

    Without --python, they are built for ortcache's own onnxruntime, the active environment and
    every enabled one, also if that is enabled later. An environment that lacks onnxruntime or the
    provider is skipped.

    Watching a folder again with other options adds a configuration. --include replaces
    watch.include and --exclude adds to watch.exclude; each stays until it is given again. It exits
    with 1 if the configuration cannot work.

    Example: ortcache watch ~/models --provider openvino --python app/.venv
    """
    request = arguments.way(folders, provider, option, recipe, python)
    names = list(map(arguments.path, arguments.expanded(folders)))
    both = {"include": arguments.globs(include, names), "exclude": arguments.globs(exclude, names)}
    globs = {name: given for name, given in both.items() if given}
    if dry_run:
        preview.show(names, globs=globs, recipe=recipe, as_json=as_json)
        return
    from ortcache.cli import environments

    params = {"folders": names, "ask": request, **globs}
    if (prefix := environments.active()) and (active := environments.python_of(prefix)):
        params["active"] = arguments.path(active)
    reply = connection.call("watch", params)
    if as_json:
        emit(reply)
        return
    for root in reply["watched"]:
        say(("watching ", "green"), f"{short_path(root['path'])} for {watched_as(root)}")
    for one in {one["python"]: one for one in reply["builders"]}.values():
        if one["problem"]:
            say(badge("skipped"), short_path(one["python"]), (f"  {one['problem']}", "dim"))
        else:
            say(f"{'builds':<9}", f"for {one['onnxruntime']} of {short_path(one['python'])}")
    say(("`ortcache status` shows the builds", "dim"))


def unwatch(folders: Folders, as_json: Json = False) -> None:
    """Stop watching these folders. Their artifacts stay until gc needs the space.

    It exits with 1 if a folder is not watched.

    Example: ortcache unwatch ~/models
    """
    names = list(map(arguments.path, arguments.expanded(folders)))
    reply = connection.call("unwatch", {"folders": names})
    if as_json:
        emit(reply)
        return
    for name in names:
        say(f"no longer watching {short_path(name)}")


def build(
    paths: Paths,
    provider: Providers = None,
    option: Options = None,
    recipe: Recipe = None,
    python: Python = None,
    as_json: Json = False,
) -> None:
    """Build these models now, and show the size and the speed-up of each artifact.

    It also tries again what has failed or is quarantined. It exits with 1 if any model fails or
    bypasses the cache.

    Example: ortcache build model.onnx -p openvino -o device_type=NPU
    """
    request = arguments.way(paths, provider, option, recipe, python)
    _call_for_each_model("build", paths, {"ask": request}, as_json=as_json)


def push(
    paths: Paths,
    provider: Providers = None,
    option: Options = None,
    recipe: Recipe = None,
    python: Python = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also send what is there already, to repair it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Upload these models' artifacts to the shared cache, building them first if need be.

    It uploads only the configuration that you give, and prints `present` if the shared cache has
    that already. Machines that push the same models at once divide the builds among themselves. It
    exits with 1 if any model fails.

    Example: ORTCACHE_REMOTE=s3://bucket/ortcache ortcache push models/
    """
    request = arguments.way(paths, provider, option, recipe, python)
    _call_for_each_model("push", paths, {"ask": request, "force": force}, as_json=as_json)


def pull(
    paths: Paths,
    provider: Providers = None,
    option: Options = None,
    recipe: Recipe = None,
    python: Python = None,
    as_json: Json = False,
) -> None:
    """Download these models' artifacts from the shared cache, and build nothing.

    It exits with 1 if any model fails.

    Example: ORTCACHE_REMOTE=s3://bucket/ortcache ortcache pull models/
    """
    request = arguments.way(paths, provider, option, recipe, python)
    _call_for_each_model("pull", paths, {"ask": request}, as_json=as_json)


def lookup(
    model: Model,
    provider: Providers = None,
    option: Options = None,
    recipe: Recipe = None,
    python: Python = None,
    wait: Annotated[bool, typer.Option("--wait", help="On a miss, wait for the build.")] = False,
    as_json: Json = False,
) -> None:
    """Print the path of a model's artifact. Exits with 1 unless it is a hit.

    A miss starts a build. `status` counts it as neither a hit nor a miss.

    Example: ortcache lookup model.onnx --json
    """
    params: dict[str, Any] = {
        "path": arguments.model(model),
        "ask": arguments.ask(provider, option, recipe, python),
        "wait": wait,
    }
    try:
        with progress(short_path(params["path"])) if wait else contextlib.nullcontext() as report:
            reply = call_about_model("peek", params, report)
    except Unreachable as error:
        reply = {"state": "bypassed", "reason": str(error), "hint": error.hint}
    if as_json:
        emit({key: reply.get(key) for key in ("state", "artifact", "load_options", "reason")})
    elif reply["state"] != "hit":
        complain(f"{reply['state']}: {reply['reason']}", _hint(reply))
    elif sys.stdout.isatty():
        say_whole(str(reply["artifact"]))
    else:
        sys.stdout.buffer.write(host.for_pipe(f"{reply['artifact']}\n", sys.stdout))
    raise typer.Exit(reply["state"] != "hit")


def _call_for_each_model(
    method: str, written: list[str], params: dict[str, Any], *, as_json: bool
) -> None:
    """Call the daemon's method for each model and print the results. Exit with 1 if any fails."""
    models = arguments.models(written)
    params = {**params, "remote_env": arguments.remote_env()}
    # The models whose earlier failures the daemon has already been told to forget.
    retried = set()
    if method == "build" and len(models) > 1:
        # Queue them all, so that several are built at once while we wait for each in turn.
        with progress("reading") as report:
            for path in models:
                report(short_path(path))
                reply = call_about_model(method, {**params, "path": path, "retry": True})
                if reply.get("miss") != "reading":
                    retried.add(path)
    failures, number = 0, 0
    remaining, deferred = deque(models), set[str]()
    while remaining:
        path, started = remaining.popleft(), time.monotonic()
        with progress(f"[{number + 1}/{len(models)}] {short_path(path)}") as report:
            waiting = {**params, "path": path, "wait": True, "retry": path not in retried}
            if method == "push" and remaining and path not in deferred:
                waiting["defer"] = True
            reply = call_about_model(method, waiting, report)
            if reply.get("damaged"):  # the daemon has removed the artifact, and builds it again
                remark(("repairing ", "yellow"), f"{short_path(path)}: {reply['reason']}")
                reply = call_about_model(method, waiting, report)
        if reply.get("miss") == protocol.CLAIMED:
            # Another machine is working through the same list, so we go on in another order.
            if not deferred:
                random.shuffle(remaining)
            deferred.add(path)
            remaining.append(path)
            continue
        number += 1
        if reply["state"] != "hit":
            failures += 1
        if as_json:
            outcome = {key: reply.get(key) for key in ("state", "artifact", "reason")}
            emit({"path": path, **outcome, **(reply.get("measured") or {})})
        else:
            _report(path, reply, time.monotonic() - started)
    if failures and len(models) > 1 and not as_json:
        complain(f"{failures:,} of {plural(len(models), 'model')} failed")
    raise typer.Exit(bool(failures))


def _hint(reply: LookupReply) -> str | None:
    """Return what to do about this particular failure, if that is known.

    There is no fallback to the general advice for a miss, which is to run `ortcache build`.
    """
    return reply.get("hint") or remedies.for_reason(reply["reason"])


def _report(path: str, reply: LookupReply, seconds: float) -> None:
    if reply["state"] != "hit":
        complain(f"{short_path(path)}: {reply['reason']}", _hint(reply))
    elif sent := reply.get("sent_bytes"):
        say(
            (f"{'pushed':<9}", "green"),
            short_path(path),
            (f"  {format_size(sent)} in {format_duration(seconds)}", "dim"),
        )
    elif sent == 0:
        say((f"{'present':<9}", "green"), short_path(path))
    else:
        say(badge("ready"), short_path(path), (f"  {_size_and_speedup(reply['measured'])}", "dim"))


def _size_and_speedup(measured: dict[str, Any]) -> str:
    size, plain, load = measured["bytes"], measured["plain_seconds"], measured["load_seconds"]
    text = format_size(size)
    if (shared := size - measured["own_bytes"]) > size / 100:
        text += f" ({format_size(shared)} shared)"
    if measured.get("withheld"):
        return f"{text}, slower than the model, which default sessions load instead"
    if not (load and plain):
        return text
    gain = f"{plain / load:.1f}x as fast" if plain >= load else "no faster"
    return f"{text}, {gain} ({format_duration(plain)} -> {format_duration(load)})"
