"""Reads the metadata that ``get_modelmeta()`` shows, and moves it between models.

Metadata has its own hash and is not part of an artifact's key. A model that differs only in its
metadata, such as an export date, gets a copy of the artifact's graph with that metadata in it.
"""

from typing import Any

from ortcache._common.protocol import COMPATIBILITY
from ortcache.model.graph_hash import digest, text
from ortcache.model.proto import pb

# What ORT shows for a model that has no version.
NO_VERSION = 2**63 - 1
_MODEL_FIELDS: Any = (
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
    "metadata_props",
)
_GRAPH_FIELDS: Any = ("name", "doc_string")


def shown(model: pb.ModelProto) -> dict[str, Any]:
    """Return the metadata as ORT's ``ModelMetadata`` shows it, where the last equal key wins."""
    custom = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    return {
        "producer_name": text(model.producer_name),
        "graph_name": text(model.graph.name),
        "domain": text(model.domain),
        "description": text(model.doc_string),
        "graph_description": text(model.graph.doc_string),
        "version": model.model_version if model.HasField("model_version") else NO_VERSION,
        "custom_metadata_map": dict(sorted(custom.items())),
    }


def metadata_hash(model: pb.ModelProto) -> str:
    return digest("metadata", shown(model)).hex()


def take(model: pb.ModelProto) -> pb.ModelProto:
    """Remove the metadata from a model, and return it as a model that holds nothing else."""
    taken = pb.ModelProto()
    for source, target, names in (
        (model, taken, _MODEL_FIELDS),
        (model.graph, taken.graph, _GRAPH_FIELDS),
    ):
        for field, value in source.ListFields():
            if field.name == "metadata_props" and source is model:
                taken.metadata_props.extend(value)
            elif field.name in names:
                setattr(target, field.name, text(value) if isinstance(value, bytes) else value)
        for name in names:
            source.ClearField(name)
    return taken


def stamp(model: pb.ModelProto, metadata: pb.ModelProto) -> None:
    """Replace the model's metadata with what ``take`` returned for another model.

    The compatibility entries that ORT added to ``model`` stay, unless ``metadata`` has its own.
    """
    previous = take(model)
    model.MergeFrom(metadata)
    if not compatibility(metadata):
        model.metadata_props.extend(compatibility(previous))


def compatibility(model: pb.ModelProto) -> list[pb.StringStringEntryProto]:
    """Return the entries in which ORT records what a compiled model is compatible with."""
    return [entry for entry in model.metadata_props if text(entry.key).startswith(COMPATIBILITY)]
