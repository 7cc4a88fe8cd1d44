"""onnx's backend node cases: the fingerprint tells them apart, and the cache serves them."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort

import ortcache
from ortcache.model import fingerprint
from tests.support import backend
from tests.support.graphs import save
from tests.support.harness import LONG

SAMPLE = 30
RANDOM = ("bernoulli", "training_dropout")


def test_backend_cases(cache, tmp_path):
    """One test, since collecting the cases takes longer than either check."""
    cases = backend.cases()
    paths = {case.name: save(case.model, tmp_path / f"{case.name}.onnx") for case in cases}
    by_hash = {}
    for case in cases:
        found = fingerprint(paths[case.name])
        first = by_hash.setdefault((found.structure, found.weights), case)
        assert meaning(first.model) == meaning(case.model), (first.name, case.name)
    assert len(by_hash) > 1000

    runnable, troubles = 0, []
    chosen = cases if LONG else random.Random(0).sample(cases, SAMPLE)
    with ThreadPoolExecutor(2) as pool:
        for trouble in pool.map(lambda case: through_cache(case, paths[case.name]), chosen):
            runnable += trouble is not None
            troubles += [trouble] if trouble else []
    print(
        f"\n{len(cases)} cases, {len(by_hash)} distinct; plain ORT runs {runnable} of those tried"
    )
    print(f"{runnable - len(troubles)} hits with equal results", *troubles, sep="\n")
    assert runnable > len(chosen) / 2
    assert not troubles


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


def through_cache(case, path):
    """None if plain ORT cannot run the case, else what went wrong, which is nothing."""
    quiet = ortcache.SessionOptions()
    quiet.log_severity_level = 4
    quiet.intra_op_num_threads = 1
    try:
        oracle = ort.InferenceSession(path, quiet)
        names = [value.name for value in case.model.graph.input]
        feeds = [dict(zip(names, map(as_input, data), strict=True)) for data, _ in case.data_sets]
        expected = [oracle.run(None, feed) for feed in feeds]
    except Exception:
        return None
    session = ortcache.session(path, quiet, wait=True)
    if session.ortcache.state != "hit":
        return f"{case.name}: {session.ortcache.reason}"
    exact = not any(word in case.name for word in RANDOM)
    results = [session.run(None, feed) for feed in feeds]
    return "" if bits(results, exact) == bits(expected, exact) else f"{case.name}: other results"


def as_input(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def bits(result, exact):
    if isinstance(result, list):
        return [bits(item, exact) for item in result]
    if not isinstance(result, np.ndarray):
        return result
    data = result.tolist() if result.dtype == object else result.tobytes()
    return result.dtype, result.shape, exact and data
