"""Names from users, models and servers reach the terminal as text, never as commands or markup."""

import re

import onnx
import pytest
from typer.testing import CliRunner

from ortcache.cli.app import app
from tests.support import systems
from tests.support.graphs import model, node, rand, save, tensor, value
from tests.support.harness import cli, on_terminal

# A title, a cleared screen, the C1 form of ESC [, a right-to-left override, and rich's markup.
ODD = "\x1b]0;title\x07\x1b[2J\x9b2J\r\u202e[red]x[link=y]"
NOT_UTF8 = "\udcff"
# What ortcache itself sends to a terminal: colours, and the spinner's cursor movements.
OWN_CODES = re.compile(r"\x1b\[(?:[\d;]*m|\?25[lh]|\d*[AK])|\r(?=\n|\x1b\[\d*[AK])|\n")


def assert_text(output):
    assert OWN_CODES.sub("", output).isprintable(), ascii(output)


@pytest.mark.parametrize(
    "words",
    [
        [ODD],
        [f"--{ODD}"],
        ["daemon", ODD],
        ["ls", ODD],
        ["ls", f"--{ODD}"],
        ["doctor", ODD + "[/bold]"],
        ["build", "model.onnx", "-p", ODD],
        ["build", "model.onnx", "-o", f"={ODD}"],
        ["gc", "--max-size", ODD],
        ["env", "--shell", ODD],
    ],
    ids=lambda words: " ".join(words).replace(ODD, "ODD"),
)
def test_usage_errors(words):
    done = CliRunner().invoke(app, words)
    assert (done.exit_code, "title" in done.output) == (2, True)
    assert_text(done.output)


def odd_model():
    name = f"name{ODD}~~~~"
    made = model(
        [node("MatMul", [f"x{name}", name], [f"y{name}"], name=name)],
        [tensor(name, rand(0)), tensor(f"copy{name}", rand(0))],
        [value(f"x{name}", (name, 32))],
        [value(f"y{name}", None)],
    )
    onnx.helper.set_model_props(made, {name: name})
    made.opset_import.add(domain=name, version=1)
    return made


@systems.terminal
def test_the_names_of_files_and_of_a_models_parts(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_REMOTE", f"file://{tmp_path}/remote{ODD}")
    cache.configure('[recipes."\\u001b[2J"]')
    folder, bundle = tmp_path / f"models{ODD}", tmp_path / f"bundle{ODD}"
    path = save(odd_model(), folder / f"{ODD}.onnx")
    broken = odd_model()
    broken.graph.node[0].op_type = ODD
    undecodable = folder / f"{NOT_UTF8}.onnx"
    undecodable.write_bytes(broken.SerializeToString().replace(b"~~~~", b"\xff\x9b\xfe\xfd"))
    commands = [
        ("build", folder),
        ("build", path, "-p", f"{ODD}ExecutionProvider"),
        ("push", path),
        ("export", bundle, path),
        ("verify", bundle),
        ("inspect", path),
        ("inspect", undecodable),
        ("diff", path, undecodable),
        ("hash", path, undecodable),
        ("watch", folder, "--dry-run"),
        ("explain", undecodable),
        ("status", "--all"),
        ("ls",),
        ("config",),
        ("daemon", "logs"),
    ]
    for words in commands:
        shown = on_terminal(*words, COLUMNS="1000")
        assert "[red]x[link=y]" in shown and "Traceback" not in shown, words
        assert_text(shown)


def test_a_log_that_something_else_has_written_to(cache):
    cache.root.mkdir(mode=0o700)
    (cache.root / "daemon.log").write_bytes(b"a\x1b[2J\xff\xc2\x85\xe2\x80\xaeb\n")
    assert cli("daemon", "logs").stdout == r"a\x1b[2J\xff\x85\u202eb" + "\n"
