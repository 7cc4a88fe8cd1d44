"""onnx's backend node cases: the fingerprint tells them apart, and the cache serves them."""

import random
from collections import Counter

import numpy as np
import onnx

from ortcache.model import fingerprint
from tests.support import backend
from tests.support.harness import LONG
from tests.support.releases import RELEASES, compare, save_with_feeds

SAMPLE = 30


def test_backend_cases(make_cache, tmp_path):
    """One test, since collecting the cases takes longer than either check."""
    cases = backend.cases()
    paths = {c.name: save_with_feeds(c.model, feeds(c), tmp_path / f"{c.name}.onnx") for c in cases}
    by_hash = {}
    for case in cases:
        found = fingerprint(paths[case.name])
        first = by_hash.setdefault((found.structure, found.weights), case)
        assert meaning(first.model) == meaning(case.model), (first.name, case.name)
    assert len(by_hash) > 1000
    print(f"\n{len(cases)} cases, {len(by_hash)} distinct")

    troubles = []
    for seed, release in enumerate(RELEASES):
        chosen = cases if LONG else random.Random(seed).sample(cases, SAMPLE)
        with make_cache(release).current() as cache:
            cache.configure("build.jobs = 3")
            verdicts = compare(release, [paths[case.name] for case in chosen], apps=1 + 2 * LONG)
            cache.stop()
        counts = Counter(verdict.partition(":")[0] for verdict in verdicts.values())
        print(f"backend cases under {release}: {dict(counts)}", flush=True)
        troubles += [f"{release} {p.stem} {v}" for p, v in verdicts.items() if ":" in v]
        assert counts["equal"] > len(chosen) / 4
    assert not troubles, "\n".join(troubles)


def meaning(model):
    """An independent, cruder canonical form: the graph with its inner names numbered in order."""
    twin = onnx.ModelProto()
    twin.CopyFrom(model)
    names = {"": ""} | {v.name: v.name for v in (*twin.graph.input, *twin.graph.output)}

    def rename(graph):
        graph.name = graph.doc_string = ""
        for node in graph.node:
            node.name = node.doc_string = ""
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    rename(attribute.g)
                if attribute.HasField("t"):
                    attribute.t.name = ""
            for field in (node.input, node.output):
                field[:] = [names.setdefault(name, f"#{len(names)}") for name in field]
        for declared in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            declared.name = names.setdefault(declared.name, f"#{len(names)}")

    rename(twin.graph)
    return twin.ir_version, list(twin.opset_import), twin.graph


def feeds(case):
    names = [value.name for value in case.model.graph.input]
    return [dict(zip(names, map(as_input, data), strict=True)) for data, _ in case.data_sets]


def as_input(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data
