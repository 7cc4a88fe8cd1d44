"""A release of onnxruntime whose private parts differ gives a plain session with a reason."""

import shutil
import sys
from pathlib import Path

import onnxruntime
import pytest

from tests.support.harness import cli, run

LAYER = "onnxruntime_inference_collection"
PARAMETERS = "(self, providers, provider_options, disabled_optimizers=None)"
CALL = "_create_inference_session(providers, provider_options, disabled_optimizers)"
# What the reason names, and the replacements that make such a release from this one.
CHANGES = {
    "_read_config_from_model": {"self._read_config_from_model": "self._reads_config"},
    "_model_path": {"._model_path": "._path"},
    "_model_bytes": {"._model_bytes": "._bytes"},
    "_sess_options": {"._sess_options": "._options"},
    "_model_meta": {"._model_meta": "._about"},
    "_sess;": {"._sess.": "._native.", "._sess =": "._native =", "._sess,": "._native,"},
    "_create_inference_session": {"_create_inference_session": "_make"},
    "the arguments": {
        PARAMETERS: "(self, providers, provider_options, disabled_optimizers=None, *, new=0)",
        CALL: CALL.replace(")", ", new=1)"),
    },
    "the arguments of": {
        PARAMETERS: "(self, provider_options, providers, disabled_optimizers=None)",
        CALL: "_create_inference_session(provider_options, providers, disabled_optimizers)",
    },
    "the arguments of _": {
        PARAMETERS: "(self, *, providers, provider_options, disabled_optimizers=None)",
        CALL: "_create_inference_session(providers=providers, provider_options=provider_options)",
    },
    "_read_config_from_model;": {
        "self._read_config_from_model = ": "_ = ",
        ", self._read_config_from_model)": ", hasattr(self, 'x') and self._read_config_from_model)",
    },
    "the modules": {LAYER: "sessions"},
    # These are no obstacle.
    "hit": {"class Session:": "class Base:", "(Session)": "(Base)", " Session.": " Base."},
    "hit\n": {CALL: CALL.replace("(providers, ", "(providers=providers, provider_options=")
              .replace(" disabled_optimizers", " disabled_optimizers=disabled_optimizers")},
}  # fmt: skip

APP = """import sys, numpy as np, onnxruntime as ort
def show(session):
    print(session.run(None, {"x": np.ones((2, 32), "f")})[0].tobytes().hex())
    return session
options = ort.SessionOptions()
made = show(ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"]))
if hasattr(made, "ortcache"):
    import ortcache
    for session in (made, show(ortcache.session(sys.argv[1], wait=True))):
        print(session.ortcache.reason or "hit")"""


def later_release(folder, replacements):
    """A tree of links to the installed onnxruntime, with its Python layer changed."""
    source = Path(onnxruntime.__file__).parent
    unneeded = shutil.ignore_patterns("__pycache__", "transformers", "quantization", "tools")
    package = folder / "onnxruntime"
    shutil.copytree(
        source, package, ignore=unneeded, copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    unused = set(replacements)
    for file in (package / "__init__.py", package / f"capi/{LAYER}.py"):
        text = file.read_text()
        for old, new in replacements.items():
            unused -= {old} if old in text else set()
            text = text.replace(old, new)
        file.unlink()
        file.with_stem(replacements.get(file.stem, file.stem)).write_text(text)
    assert not unused
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("named", CHANGES)
def test_it_gives_a_working_session(cache, path, tmp_path, named):
    env = later_release(tmp_path / "later", CHANGES[named])
    if named.startswith("hit"):
        cli("build", path)
    (expected,) = run(sys.executable, "-c", APP, path, env=env).stdout.splitlines()
    done = cli("run", "--", sys.executable, "-c", APP, path, env=env)
    first, second, *reasons = done.stdout.splitlines(keepends=True)
    assert (first.strip(), second.strip(), done.stderr) == (expected, expected, "")
    assert [named in reason for reason in reasons] == [True, True], reasons
