"""Bundles and the shared cache on other x86 CPUs: by a changed /proc/cpuinfo, and under qemu."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node

import ortcache
from ortcache._common import bundle_format
from ortcache.compiler.portable import for_any_cpu
from tests.bundles.test_serving import export  # noqa: F401
from tests.native.sanitized import app, built  # noqa: F401
from tests.native.test_bundles import only
from tests.support import graphs, native
from tests.support.awkward import stale_shape_in_a_branch
from tests.support.graphs import layers, rand, save, tensor, value
from tests.support.harness import ORTCACHE, cli, cli_json, inside, program, run

APP = """import json, sys, numpy as np, onnxruntime, ortcache
sessions = ortcache.session(sys.argv[1]), onnxruntime.InferenceSession(sys.argv[1])
(given,) = sessions[0].get_inputs()
x = np.random.default_rng(0).standard_normal(given.shape).astype("f")
cached, plain = (one.run(None, {"x": x})[0].tobytes() for one in sessions)
assert cached == plain
print(json.dumps(sessions[0].ortcache.reason))"""


def convolutions(dtype="f"):
    """ORT lays these weights out in blocks of 8 or 16 channels, depending on the CPU."""
    number = TensorProto.FLOAT if dtype == "f" else TensorProto.FLOAT16
    nodes = [node("Cast", ["x"], ["h0"], to=number)]
    for n in range(2):
        nodes.append(node("Conv", [f"h{n}", f"w{n}"], [f"c{n}"], pads=[1] * 4))
        nodes.append(node("Relu", [f"c{n}"], [f"h{n + 1}"]))
    nodes.append(node("Cast", ["h2"], ["y"], to=TensorProto.FLOAT))
    weights = [tensor(f"w{n}", (rand(n, 32, 32, 3, 3) / 9).astype(dtype)) for n in range(2)]
    return graphs.model(nodes, weights, inputs=[value("x", (1, 32, 8, 8))])


def another_maker(tmp_path):
    text = Path("/proc/cpuinfo").read_text()
    for flag in (" sse4a", " smep", " avx512_bf16"):
        text = text.replace(flag, "") if flag in text else text.replace(" sse2", " sse2" + flag)
    (tmp_path / "cpuinfo").write_text(text)
    return [(tmp_path / "cpuinfo", "/proc/cpuinfo")]


def on(cpu, path, bundle):
    """Return the reason or None, after comparing the results with a plain session's there."""
    qemu = program("qemu-x86_64")
    return json.loads(
        run(qemu, "-cpu", cpu, sys.executable, "-c", APP, path, env=only(bundle)).stdout
    )


def test_another_makers_cpu_shares_everything(app, cache, other, shared, path, tmp_path):  # noqa: F811
    mounts, variables = another_maker(tmp_path), {"ORT_SERVICE_HOST": "10.0.0.1"}
    cli("push", path)
    cli("export", bundle := tmp_path / "bundle", path)
    cli("export", bundle, path, "--python", native.library())
    env = only(bundle) | variables
    assert inside(mounts, sys.executable, "-c", APP, path, env=env).stdout == "null\n"
    inside(mounts, ORTCACHE, "run", "--require-hit", *app.command(f"path={path}"), env=env)
    cache.stop()
    for machine, command in ((cache, "build"), (other, "pull")):
        inside(mounts, ORTCACHE, command, path, env=machine.env | variables)
    assert (cache.counter("builds"), other.counter("downloads")) == (2, 1)


def test_a_portable_entry_is_right_on_each_class(cache, path, tmp_path):
    exact, portable = tmp_path / "exact", tmp_path / "portable"
    cli("export", exact, save(convolutions(), path))
    assert "any CPU" in cli("export", portable, path, "--portable").stdout
    graph = {one: next(one.glob("*.onnx")).read_bytes() for one in (exact, portable)}
    assert b"ReorderOutput" in graph[exact] and b"ReorderOutput" not in graph[portable]
    assert "export --portable" in on("SandyBridge", path, exact)
    for cpu in ("SandyBridge", "Haswell", "EPYC"):
        assert on(cpu, path, portable) is None


def test_what_is_exported_on_one_cpu_of_a_class_serves_the_other(cache, path, tmp_path):
    """Only the app is emulated, so the daemon gets a /proc/cpuinfo, and its worker an emulator."""
    qemu, python = program("qemu-x86_64"), tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {qemu} -cpu Haswell {sys.executable} "$@"')
    python.chmod(0o755)
    code = "import ortcache._host as host; print(host.cpu_features())"
    flags = run(python, "-c", code).stdout.split()[1:]
    assert "avx2" in flags and "avx512f" not in flags
    (tmp_path / "cpuinfo").write_text(f"processor: 0\nflags: {' '.join(flags)}\n")
    command = ("export", tmp_path / "bundle", save(convolutions(), path), "--python", python)
    inside([(tmp_path / "cpuinfo", "/proc/cpuinfo")], ORTCACHE, *command)
    assert on("EPYC", path, tmp_path / "bundle") is None
    assert "differs: cpu" in on("SandyBridge", path, tmp_path / "bundle")


def test_an_exact_entry_wins_and_both_clients_name_the_flag(app, cache, path, tmp_path):  # noqa: F811
    exact, portable, session = tmp_path / "exact", tmp_path / "portable", f"path={path}"
    for python in (sys.executable, native.library()):
        cli("export", portable, path, "--python", python, "--portable")
        cli("export", exact, path, "--python", python)
    both = only(f"{portable}:{exact}")
    code = "import ortcache, sys; print(ortcache.session(sys.argv[1]).ortcache.artifact)"
    assert run(sys.executable, "-c", code, path, env=both).stdout.startswith(str(exact))
    assert str(exact) in app(session, env=both)[0][1]
    assert app.states(session, env=only(portable)) == ["hit"]

    (tmp_path / "cpuinfo").write_text("processor: 0\nflags: sse sse2\n")
    older = [(tmp_path / "cpuinfo", "/proc/cpuinfo")]
    for command in ((sys.executable, "-c", APP, path), app.command(session)):
        start = (ORTCACHE, "run", "--summary", "--", *command)
        assert "export --portable" in " ".join(
            inside(older, *start, env=only(exact)).stderr.split()
        )
        assert str(portable) in inside(older, *start, env=both).stderr
    assert "--portable" in inside(older, ORTCACHE, "verify", exact).stdout

    shutil.copytree(portable, tmp_path / "mixed")
    cli("export", tmp_path / "mixed", path)
    assert len(cli_json("verify", tmp_path / "mixed")["entries"]) == 3


@pytest.mark.parametrize("dtype", ["f", "e"])
@pytest.mark.parametrize("level", [1, 99])
def test_an_apps_own_level_is_portable_too(export, path, level, dtype):  # noqa: F811
    options = ortcache.SessionOptions()
    options.graph_optimization_level = type(options.graph_optimization_level)(level)
    ortcache.session(save(convolutions(dtype), path), options, wait=True)
    bundle = export(path, "--portable")
    assert all(json.loads(one.read_text())["portable"] for one in bundle.glob("entries/*"))
    session = ortcache.session(path, options)
    plain = onnxruntime.InferenceSession(path, options)
    x = {"x": rand(0, 1, 32, 8, 8)}
    assert session.ortcache.state == "hit"
    assert np.array_equal(session.run(None, x)[0], plain.run(None, x)[0])


def test_what_cannot_be_portable_says_so(cache, path, tmp_path):
    done = cli("export", tmp_path / "b", path, "--portable", "-o", "session.x64quantprecision=1")
    assert "not portable" in done.stderr and "any CPU" not in done.stdout
    awkward = save(stale_shape_in_a_branch(), tmp_path / "awkward.onnx")
    line = cli_json("export", tmp_path / "b", awkward, "--portable")
    assert (line["state"], line["portable"]) == ("hit", False)
    entry = {"request": {}, "rules": {}, "toolchain": {"toolchain.cpu": "aarch64 asimd fphp"}}
    assert for_any_cpu(entry, b"")["rules"]["cpu"] == [""]
    assert "" not in for_any_cpu(entry, b"InsertedPrecisionFreeCast_x")["rules"]["cpu"]


@pytest.mark.parametrize("has_attributes", [True, False])
def test_a_clone_with_other_line_ends(app, cache, path, tmp_path, has_attributes):  # noqa: F811
    """Release 0.2.0 wrote no .gitattributes. A tensor that looks like text needs that file."""
    bundle, clone, made = tmp_path / "bundle", tmp_path / "clone", layers(1)
    if has_attributes:
        made = graphs.dense(np.frombuffer(b"ab\n>" * 1024, "f").reshape(32, 32))
    for python in (sys.executable, native.library()):
        cli("export", bundle, save(made, path), "--python", python)
    if not has_attributes:
        (bundle / ".gitattributes").unlink()
    git = (program("git"), "-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (["init"], ["add", "."], ["commit", "-m", "Add a bundle"]):
        run(*git, "-C", bundle, *words)
    run(*git, "-c", "core.autocrlf=true", "clone", bundle, clone)
    assert (b"\r\n" in (clone / bundle_format.MARKER).read_bytes()) != has_attributes
    assert run(sys.executable, "-c", APP, path, env=only(clone)).stdout == "null\n"
    assert app.states(f"path={path}", env=only(clone)) == ["hit"]
    assert "would hit 1" in cli("verify", clone).stdout
