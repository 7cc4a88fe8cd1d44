"""Makes a saved graph reproducible, for a bundle.

The result depends neither on when the graph was built nor on what else the store held, so that
exporting a model again gives the same bytes.
"""

from collections.abc import Callable

from ortcache.model.external_data import Span, entry_of, spans_of
from ortcache.model.proto import pb
from ortcache.model.traversal import graphs, tensors


def canonical(saved: bytes, file_for: Callable[[str, Span], str]) -> bytes:
    """Return the graph with its lists sorted and each external tensor in its own file.

    ``file_for`` takes a data file's location and a span of it, and returns the name of the file
    that is to hold those bytes. Prepacked weights are left out, because they differ by release and
    CPU, and ORT packs the weights again at each load anyway.
    """
    model = pb.ModelProto.FromString(saved)
    # ORT writes these in the order of its hash tables.
    model.opset_import.sort(key=lambda one: one.domain)
    for graph in graphs(model.graph):
        graph.initializer.sort(key=lambda one: one.name)
        graph.value_info.sort(key=lambda one: one.name)
        for node in graph.node:
            node.attribute.sort(key=lambda one: one.name)
    for tensor in (one for one in tensors(model) if one.data_location):
        entry = entry_of(tensor)
        span = next(spans_of(entry))
        name = file_for(entry["location"].value, span)
        del tensor.external_data[:]
        for key, value in (("location", name), ("offset", 0), ("length", span[1])):
            tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString(deterministic=True)
