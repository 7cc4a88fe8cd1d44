"""The manual's examples work from an empty cache, and print what they show.

A `python` block shows its output in a comment after each `print`.
"""

import os
import re
import sys

import pytest

from ortcache.config import reading
from tests.support import systems
from tests.support.graphs import save, slow
from tests.support.harness import ORTCACHE, ROOT, program, run
from tests.support.manual import FIRST_STEPS, PAGES, blocks, check_output, run_console_blocks

# It knows nothing of ortcache.
APP = "import onnxruntime\nonnxruntime.InferenceSession('model.onnx')\n"
WITH_EXAMPLES = [
    page
    for page in PAGES
    if page not in FIRST_STEPS and (blocks(page, "console") or blocks(page, "python"))
]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
@systems.shell
def test_examples(page, cache, make_cache, tmp_path):
    make_cache("another-machine")
    save(slow(0), tmp_path / "model.onnx")
    save(slow(1), tmp_path / "models/other.onnx")
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    if any("$ node " in block for block in blocks(page, "console")):
        program("node")
    path = os.pathsep.join([os.path.dirname(ORTCACHE), os.environ["PATH"]])
    run_console_blocks(page, cwd=tmp_path, env={"PATH": path, "HOME": str(tmp_path)})

    for number, block in enumerate(blocks(page, "python")):
        shown = re.findall(r"^print\(.*?(?:  # (.*))?$", block, re.M)
        assert all(shown), block
        # No block may hit only because an earlier one has built the model.
        own = make_cache(f"block-{number}")
        check_output(run(sys.executable, "-c", block, cwd=tmp_path, env=own.env).stdout, shown)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_settings_are_valid(page, tmp_path):
    for block in blocks(page, "toml"):
        (file := tmp_path / "example.toml").write_text(block, "utf-8")
        reading.load(str(file))
