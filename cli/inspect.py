"""The commands that read models directly, without the daemon: `inspect`, `hash` and `diff`."""

from typing import Annotated

import typer

from ortcache._common.protocol import OrtcacheError
from ortcache.cli import arguments
from ortcache.cli.arguments import Json, Model
from ortcache.cli.output import complain, emit, label, say, say_whole, short_path
from ortcache.config.units import format_size, plural

LINES_SHOWN = 8
SHORT_HASH = 8


def hash_models(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help=".onnx files.")],
    as_json: Json = False,
) -> None:
    """Print each model's structure, weights and metadata hashes.

    It reads the files afresh and needs no daemon. It exits with 1 if a file is not a model.

    Example: ortcache hash a.onnx b.onnx
    """
    from ortcache.model import ModelError, fingerprint

    failed = False
    for path in arguments.expanded(models):
        try:
            hashes = vars(fingerprint(arguments.file(path)))
        except ModelError as error:
            failed = True
            if as_json:
                emit({"path": path, "error": str(error)})
            else:
                complain(f"{path}: {error}")
            continue
        if as_json:
            emit({"path": path, **hashes})
        else:
            say_whole("  ".join([*hashes.values(), path]))
    raise typer.Exit(failed)


def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's hashes, interface, data files, subgraphs, largest tensors and duplicates.

    Example: ortcache inspect model.onnx
    """
    from dataclasses import asdict

    from ortcache import model as library

    try:
        found = library.inspect(arguments.file(model))
    except library.ModelError as error:
        raise OrtcacheError(f"{model}: {error}") from error
    if as_json:
        emit(asdict(found))
        return
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    sections = {
        "model": [
            short_path(found.path),
            f"{plural(found.nodes, 'node')}, {format_size(found.weight_bytes)} of weights",
        ],
        "structure": [found.structure],
        "weights": [found.weights],
        "metadata": [found.metadata],
        "opsets": [f"{opsets} (IR {found.ir_version})"],
        "inputs": [f"{name}  {kind}" for name, kind in found.inputs.items()],
        "defaults": [f"{name}  {kind}" for name, kind in found.overridable_initializers.items()],
        "outputs": [f"{name}  {kind}" for name, kind in found.outputs.items()],
        "data": [
            f"{format_size(size):>7}  {short_path(path)}" for path, size in found.data_files.items()
        ],
        "subgraphs": [
            f"{'  ' * graph.id.count('/')}{graph.id.rpartition('/')[2]}  "
            f"{plural(graph.nodes, 'node')}, "
            f"structure {graph.structure[:SHORT_HASH]}, weights {graph.weights[:SHORT_HASH]}"
            for graph in found.subgraphs
        ],
        "largest": [
            f"{format_size(t.bytes):>7}  {t.name}  {t.type}" for t in found.largest_tensors[:5]
        ],
        "duplicate": [
            f"{format_size(d.wasted_bytes):>7}  {len(d.names):,} x {d.type}: "
            + ", ".join(d.names[:2])
            for d in found.duplicates
        ],
    }
    if found.duplicates:
        groups = plural(len(found.duplicates), "group")
        sections["duplicate"].insert(0, f"{format_size(found.wasted_bytes)} wasted in {groups}")
    for name, lines in sections.items():
        for i, text in enumerate(lines[:LINES_SHOWN]):
            say(label("" if i else name), text)
        if len(lines) > LINES_SHOWN:
            say(label(""), (f"and {len(lines) - LINES_SHOWN:,} more; --json lists them", "dim"))


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="The model before.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The model after.")],
    as_json: Json = False,
) -> None:
    """Say what changed between two models. Exits with 0 if structure and weights are equal.

    Example: ortcache diff old.onnx new.onnx
    """
    from ortcache import model as library

    found = library.diff(arguments.file(a), arguments.file(b))
    if as_json:
        emit({"equivalent": found.equivalent, **vars(found)})
    else:
        differing = [name for name in ("structure", "weights", "metadata") if getattr(found, name)]
        if found.equivalent:
            say(("equivalent", "green"), ": only the metadata differs" if differing else "")
        else:
            say(("different", "yellow"), f": {', '.join(differing)}")
        for change in found.changes:
            say("  " + change)
    raise typer.Exit(not found.equivalent)
