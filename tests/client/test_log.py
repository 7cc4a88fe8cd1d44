"""ORTCACHE_LOG in the Python client. ``tests/native`` has the C client's."""

import os
import re
import sys

import pytest

import ortcache
from ortcache._common import facts, log
from tests.support import systems
from tests.support.environments import APP
from tests.support.harness import cli, run

LINE = r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z ortcache\[\d+\] \S.*"


def test_decisions_and_ignored_errors_are_logged(cache, path, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_LOG", str(file := tmp_path / "client.log"))
    artifact = ortcache.session(path, wait=True).ortcache.artifact
    monkeypatch.setenv(
        "ORTCACHE_BUNDLE",
        str(tmp_path / "no\x1bbundle" if os.name != "nt" else tmp_path / "nobundle"),
    )
    ortcache.session(path)
    lines = file.read_text().splitlines()
    assert all(re.fullmatch(LINE, line) and line.isprintable() for line in lines)
    assert f"request for {path}" in lines[0]
    assert lines[-1].endswith(f"hit {path}: {artifact}")
    assert any("ignored in ortcache" in line and "bundle" in line for line in lines)


def test_standard_error_and_a_log_that_cannot_be_written(cache, path, tmp_path):
    cli("build", path)
    for name, is_shown in (("-", True), (str(tmp_path), False), ("", False)):
        done = cli("run", sys.executable, "-c", APP, path, env={"ORTCACHE_LOG": name})
        assert (done.stdout, bool(re.search(LINE, done.stderr))) == ("hit\n", is_shown)


@systems.shell
def test_a_pipe_that_nobody_reads_does_not_block(cache, path, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    cli("run", sys.executable, "-c", APP, path, env={"ORTCACHE_LOG": str(pipe)})


def test_without_the_variable_a_hit_does_not_import_it(cache, path):
    cli("build", path)
    code = "import sys, ortcache; ortcache.session(sys.argv[1]); print(*sys.modules)"
    assert "_common.log" not in run(sys.executable, "-c", code, path).stdout


def test_a_client_that_cannot_be_installed_says_why(cache, path, tmp_path):
    code = f"import sys; sys.modules['ortcache'] = None\n{APP}"
    done = cli("run", sys.executable, "-c", code, path, env={"ORTCACHE_LOG": "-"})
    assert (done.stdout, "could not be installed" in done.stderr) == ("off\n", True)


def test_no_secret_is_logged(cache, path):
    code = """import sys, ortcache
ortcache.lookup(sys.argv[1], wait=sys.argv[2] == "wait")
ortcache.session(sys.argv[1], providers=[("CPUExecutionProvider", {"key": "hunter2-option"})])"""
    for value, wait in (("hunter2-before", "wait"), ("hunter2-after", "no")):
        env = {"ORTCACHE_LOG": "-", "ORT_ANYTHING": value}
        said = run(sys.executable, "-c", code, path, wait, env=env).stderr
        assert "hunter2" not in said
    assert "variable.ORT_ANYTHING is sha256:" in said


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("bad key hunter22", "bad key ***"),
        ("https://me:pw@host/x?sig=abc&t=1 failed", "https://***@host/x?***&*** failed"),
        ("the level is disable", "the level is disable"),
    ],
)
def test_secrets_are_taken_out(text, shown):
    assert log.without_secrets(text, [("API_KEY", "hunter22"), ("level", "disable")]) == shown


def test_a_reason_shows_no_secret_option():
    _, reason = facts.describe_change({"X.license_key": "hunter22"}, {"X.license_key": "hunter23"})
    assert ("license_key" in reason, "hunter" in reason) == (True, False)
