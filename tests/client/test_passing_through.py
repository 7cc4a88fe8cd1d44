"""With no daemon to be had, the app gets a plain session and the reason."""

import ast
import sys

import pytest

import ortcache
from tests.support.graphs import observe, plain
from tests.support.harness import ROOT, app


def check(path, reason):
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.state, observe(session)) == ("bypassed", plain(path))
    assert reason in session.ortcache.reason


def test_disabled(cache, path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_DISABLE", "1")
    check(path, "ORTCACHE_DISABLE")
    assert not cache.root.exists()


def test_frozen(cache, path, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    check(path, "frozen")


def test_the_cache_folder_cannot_be_made(path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_DIR", str(path / "cache"))
    check(path, "cannot be made")


def test_the_settings_are_wrong(cache, path):
    cache.configure("[store]\nmax_size = 'lots'")
    check(path, "cache.toml: store.max_size: expected a size")


def test_an_artifact_that_does_not_load(cache, path, monkeypatch):
    ortcache.lookup(path, wait=True)
    call = ortcache._resolvers.daemon.call_about_model

    def answer_and_then_lose_it(*arguments, **how):
        monkeypatch.setattr(ortcache._resolvers.daemon, "call_about_model", call)
        reply = call(*arguments, **how)
        next(cache.folders()[0].glob("*.onnx")).unlink()
        return reply

    monkeypatch.setattr(ortcache._resolvers.daemon, "call_about_model", answer_and_then_lose_it)
    check(path, "the artifact did not load")


def test_another_system(path):
    code = """import json, sys, onnxruntime, ortcache
ortcache._host.SUPPORTED = False
print(json.dumps(ortcache.session(sys.argv[1]).ortcache.reason))"""
    assert "Linux, macOS and Windows only" in app(sys.executable, code, path)


def test_importing_is_light():
    code = """import sys, socket, json, pathlib
if sys.platform == "win32":
    import ctypes, msvcrt  # as numpy does
before = set(sys.modules)
import ortcache
print(json.dumps(sorted(set(sys.modules) - before)))"""
    added = {name.partition(".")[0] for name in app(sys.executable, code)}
    assert added <= {"ortcache", "__future__", "atexit"}


@pytest.mark.parametrize(
    "file",
    [*sorted(ROOT.glob("client/**/*.py")), ROOT / "workers/session.py"],
    ids=lambda f: f"{f.parent.name}/{f.name}",
)
def test_only_the_standard_library_and_onnxruntime(file):
    names = set()
    for statement in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
        if isinstance(statement, ast.Import):
            names |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom):
            names.add(statement.module)
    allowed = {"onnxruntime", *(["ortcache"] if file.parent.name != "workers" else [])}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names <= allowed


def test_a_recipe_that_cannot_be_applied_is_not_dropped_silently(path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_DISABLE", "1")
    with pytest.warns(UserWarning, match="recipe 'small' is not applied") as caught:
        ortcache.session(path, recipe="small")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("argv", ["None", "[pathlib.Path('x')]", "['/bin/ortcache']"])
def test_importing_works_whatever_the_arguments(argv):
    code = f"import pathlib, sys; sys.argv = {argv}; from ortcache import lookup; print(1)"
    assert app(sys.executable, code) == 1
