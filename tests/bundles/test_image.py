"""As in a container: read-only throughout, another user, no home, and the client alone."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import systems
from tests.support.graphs import external, layers, save
from tests.support.harness import ORTCACHE, ROOT, cli, run, tool
from tests.support.image import NOBODY, run_in_image

pytestmark = systems.namespaces

APP = """import json, os, sys, numpy as np, onnxruntime as ort, ortcache
events = []
def hear(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    kinds = ("socket.", "subprocess.", "os.posix_spawn", "os.fork", "os.exec", "os.mkdir")
    if is_write or event.startswith(kinds):
        events.append(event)
sys.addaudithook(hear)
ours, feed = ortcache.session(sys.argv[1]), {"x": np.ones((2, 32), "f")}
assert (ours.run(None, feed)[0] == ort.InferenceSession(sys.argv[1]).run(None, feed)[0]).all()
print(json.dumps([ours.ortcache.reason, events]))"""


@pytest.fixture
def image(tmp_path):
    def inside(places, *command, **how):
        system = ("/usr", "/lib", "/lib64", "/bin")
        variables = {"PYTHONDONTWRITEBYTECODE": "1"}
        return run_in_image(tmp_path, [*system, *places], *command, **variables, **how)

    return inside


def installed(python):
    return {str(Path(one).parents[1]) for one in (python, os.path.realpath(python))}


def test_a_hit_with_no_process_socket_or_write(cache, image, path, tmp_path):
    python = tool("older")
    cli("export", tmp_path / "built", save(external(layers(1, 2, 3)), path), "--python", python)
    cache.stop()
    shutil.copytree(tmp_path / "built", tmp_path / "bundle")
    shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copy)
    places = [*installed(python), f"{tmp_path}/bundle=/srv/b", f"{tmp_path}/copy=/srv/m"]
    command = (python, "-c", APP, "/srv/m/model.onnx")
    done = image(places, *command, ORTCACHE_BUNDLE="/srv/b")
    assert (json.loads(done.stdout), done.stderr) == ([None, []], "")

    save(external(layers(1, 2, 4)), tmp_path / "copy/model.onnx")
    for home, cause in (({}, "no home folder"), ({"HOME": "/home/app"}, "/ is read-only")):
        done = image(places, *command, ORTCACHE_BUNDLE="/srv/b", **home)
        said = json.loads(done.stdout)[0]
        assert "data file /srv/m/model.data differs" in said and cause in said and not done.stderr


@pytest.mark.parametrize("user", [0, NOBODY], ids=["read-only", "belongs to user 0"])
def test_a_store_that_cannot_be_used_is_named(cache, image, path, tmp_path, user, request):
    cli("build", path)
    cli("export", tmp_path / "bundle", path)
    cache.stop()
    places = [str(ROOT), *installed(sys.executable), f"{cache.root}=/cache", f"{path.parent}=/m"]
    places.append(f"{tmp_path}/bundle=/b")
    plain_app = (
        sys.executable,
        "-c",
        "import onnxruntime as o; o.InferenceSession('/m/model.onnx')",
    )
    summary = (ORTCACHE, "run", "--summary", "--", *plain_app)
    for command in (
        (sys.executable, "-c", APP, "/m/model.onnx"),
        (ORTCACHE, "status"),
        (ORTCACHE, "doctor"),
        (ORTCACHE, "build", "/m/model.onnx"),
        summary,
    ):
        done = image(places, *command, user=user, code=None, ORTCACHE_DIR="/cache")
        said = done.stdout + done.stderr
        assert request.node.callspec.id in said and "`ortcache export`" in said, said
        assert "Traceback" not in said
    done = image(places, *summary, user=user, ORTCACHE_DIR="/cache", ORTCACHE_BUNDLE="/b")
    assert "from the bundle /b" in done.stderr
    assert "would hit 1" in image(places, ORTCACHE, "verify", "/b", user=user).stdout


def test_the_dockerfile_of_the_docs(cache, image, tmp_path):
    """Its build stage runs in a scratch folder, where uv stands in for pip."""
    page = (ROOT / "docs/guides/images.md").read_text()
    build, final = re.search(r"```dockerfile\n(.*?)```", page, re.S)[1].split("\n\n")
    source, stage = tmp_path / "stage/src", tmp_path / "stage"
    save(layers(1), source / "models/model.onnx")
    for name in run("git", "ls-files", cwd=ROOT).stdout.splitlines():
        (copy := source / "ortcache" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)
    (source / "app.py").write_text(APP.replace("sys.argv[1]", "'/models/model.onnx'"))
    uv = Path(sys.executable).with_name("uv")
    for command in re.findall(r"^RUN (.*)", build, re.M):
        command = re.sub(r"(?<= )/|^/", f"{stage}/", command)
        command = command.replace("python -m venv", f"{uv} venv -q --python {sys.executable}")
        run("sh", "-ec", re.sub(r"(\S+)/bin/pip install", rf"{uv} pip install -q -p \1", command))
    places = [str(Path(os.path.realpath(sys.executable)).parents[1])]
    for of_stage, name, target in re.findall(r"^COPY (--from=build /)?(\S+) (\S+)", final, re.M):
        origin = (stage if of_stage else source) / name
        places.append(f"{origin}={target}{name * origin.is_file()}")
    said = dict(re.findall(r"^(ENV|USER|CMD) (.*)", final, re.M))
    variables = dict(word.split("=") for word in shlex.split(said["ENV"]))
    done = image(places, *json.loads(said["CMD"]), user=said["USER"], **variables)
    assert json.loads(done.stdout) == [None, []]
