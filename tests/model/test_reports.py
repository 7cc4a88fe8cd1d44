"""`inspect` and `diff`."""

import pytest
from onnx import helper
from onnx.helper import make_node as node

from ortcache.model import diff, hashes, inspect
from ortcache.model.files import Files
from tests.support.graphs import branch, external, if_model, model, rand, save, tensor
from tests.support.pairs import PAIRS


def test_same_named_branches_have_their_own_ids_and_hashes(tmp_path):
    def subgraphs(shared, own):
        otherwise = helper.make_graph(
            [
                node(
                    "If",
                    ["c"],
                    ["u"],
                    then_branch=branch("Mul", "w"),
                    else_branch=branch("Mul", "v"),
                )
            ],
            "sub",
            [],
            [helper.make_empty_tensor_value_info("u")],
            [tensor("v", rand(own, 32))],
        )
        made = if_model(branch("Add", "w"), otherwise, [tensor("w", rand(shared, 32))])
        return {graph.id: graph for graph in inspect(save(made, tmp_path / "m.onnx")).subgraphs}

    base = subgraphs(0, 1)
    outer = "If[0].else_branch"
    assert list(base) == [
        outer,
        f"{outer}/If[0].else_branch",
        f"{outer}/If[0].then_branch",
        "If[0].then_branch",
    ]
    assert {graph.name for graph in base.values()} == {"sub"}
    assert len({(graph.structure, graph.weights) for graph in base.values()}) == 4
    assert [base[id] != graph for id, graph in subgraphs(2, 1).items()] == [True, False, True, True]
    assert [base[id] != graph for id, graph in subgraphs(0, 2).items()] == [
        True,
        True,
        False,
        False,
    ]


def test_a_weight_that_both_branches_use_is_read_once(tmp_path):
    made = if_model(branch("MatMul", "w"), branch("MatMul", "w"), [tensor("w", rand(0, 32, 999))])
    path = save(external(made), tmp_path / "m.onnx")
    with Files(path) as files:
        hashes.analyze(files)
    assert files.bytes_read == path.stat().st_size + 32 * 999 * 4


@pytest.mark.parametrize(("aliased", "wasted"), [(False, 4096), (True, 0)])
def test_duplicates(aliased, wasted, tmp_path):
    made = PAIRS["duplicated_or_aliased_through_identity"][1](aliased)
    report = inspect(save(external(made), tmp_path / "m.onnx"))
    assert report.wasted_bytes == wasted
    assert [group.names for group in report.duplicates] == ([["p", "q"]] if wasted else [])
    assert report.data_files == {str(tmp_path / "model.data"): 4096 + wasted}
    assert (report.inputs, report.opsets) == ({"x": "float[2,32]"}, {"ai.onnx": 17})


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("retrained", "tensor 'w' (float[32,32]) has other values"),
        ("other_channel_size", "tensor 'w': float[32,8] -> float[32,16]"),
        ("other_input_shape", "input 'x': float[2,32] -> float[3,32]"),
        ("other_attribute", "node 'y' (LeakyRelu): alpha: 0.1 -> 0.2"),
        ("other_opset", "opset ai.onnx: 11 -> 13"),
        ("one_random_draw_or_two", "node 'q' (RandomNormalLike) was added"),
        ("same_nodes_other_wiring", "node 'y' (Sub) reads from: Relu, Tanh -> Tanh, Relu"),
        ("export_date_and_class_names", "metadata 'date': 2026-01-01 -> 2026-01-02"),
    ],
)
def test_diff_names_the_change(name, first, tmp_path):
    paths = [save(PAIRS[name][1](b), tmp_path / f"{b}.onnx") for b in (False, True)]
    assert diff(*paths).changes[0] == first


def test_diff_stays_short(tmp_path):
    names = [f"w{i}" for i in range(50)]
    paths = [
        save(
            model(
                [node("Sum", names, ["y"])],
                [tensor(n, rand(i + s, 2)) for i, n in enumerate(names)],
            ),
            tmp_path / f"{s}.onnx",
        )
        for s in (0, 100)
    ]
    assert diff(*paths).changes[5:] == ["and 45 more tensors"]
