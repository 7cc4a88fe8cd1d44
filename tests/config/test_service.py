"""The service files, and `daemon install`.

A script stands in for systemctl, since the tests must leave the user's own services alone.
"""

import ast
import os
import plistlib
import shutil
import stat

import pytest

from ortcache._common.protocol import OrtcacheError
from ortcache.config import service
from tests.support import systems
from tests.support.harness import cli, program, run

SYSTEMD = systems.unix("systemd is for Linux")
ODD = "50% \"odd\" 'name' $x \\ <b> &\tNice=19\n\x85\u2028\u202e é😀"
CONTROLS = "\rNice=19\r\x1b[2J\x7f"


@pytest.fixture
def unit(tmp_path):
    return tmp_path / "xdg/systemd/user/ortcache.service"


@pytest.fixture
def systemctl(tmp_path):
    """Return the variables under which systemctl notes its calls, and exits with this code."""

    def make(code):
        script = tmp_path / "systemctl"
        script.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexit {code}')
        script.chmod(0o755)
        return {"PATH": str(tmp_path)}

    return make


@pytest.fixture
def old_unit(unit, tmp_path):
    """A unit that the user has edited, and keeps among their dotfiles."""
    (kept := tmp_path / "dotfiles/ortcache.service").parent.mkdir()
    kept.write_text("old")
    kept.chmod(0o640)
    unit.parent.mkdir(parents=True)
    unit.symlink_to(kept)
    return kept


@SYSTEMD
def test_installing_and_removing_the_systemd_unit(unit, systemctl, tmp_path):
    env = systemctl(0) | {"ORTCACHE_DIR": f"{tmp_path}/{ODD}{CONTROLS}"}
    cli("daemon", "install", env=env)
    assert "ortcache" not in run(program("systemd-analyze"), "verify", unit).stderr
    lines = unit.read_bytes().decode().split("\n")
    assert all(line.isprintable() and not line.startswith("Nice") for line in lines)
    cli("daemon", "uninstall", env=env | {"ORTCACHE_DIR": f"{tmp_path}/\udcff"})
    assert not unit.exists()
    calls = [line.split()[1] for line in (tmp_path / "calls").read_text().splitlines()]
    assert calls == ["daemon-reload", "enable", "disable"]


@SYSTEMD
@pytest.mark.parametrize("name", ["50% é", "a$b", "it's", 'a"b', "a\\b", "a\nb"])
def test_systemd_accepts_any_path_of_the_interpreter(tmp_path, name):
    (tmp_path / name).mkdir()
    python = shutil.copy(program("true"), tmp_path / name / "python")
    (unit := tmp_path / "ortcache.service").write_text(service.systemd([str(python)], {}).text)
    assert "ortcache" not in run(program("systemd-analyze"), "verify", unit).stderr


def test_systemd_neither_expands_the_command_nor_stops_for_one_worker():
    assert set(service.systemd(["/a$b/python"], {"A": "$c\r\x9b"}).text.splitlines()) >= {
        r'ExecStart="/bin/sh" "-c" "exec \"$$@\"" "sh" "/a$$b/python"',
        r'Environment="A=$c\x0d\xc2\x9b"',
        "OOMPolicy=continue",
    }


def test_the_launchd_agent():
    agent = plistlib.loads(service.launchd([ODD, "-m", "x"], {"A": ODD}).text.encode())
    assert agent["ProgramArguments"] == [ODD, "-m", "x"]
    assert agent["EnvironmentVariables"] == {"A": ODD}
    assert agent["ProcessType"] == "Interactive"


def test_the_script_for_windows():
    env = {"A": ODD + CONTROLS + "\udcff"}
    text = service.logon(["python"], env).text
    (line,) = (line for line in text.splitlines() if line.startswith("os.environ.update"))
    assert text.isascii() and ast.literal_eval(line.removeprefix("os.environ.update")) == env


@pytest.mark.parametrize(
    ("describe", "char"),
    [(service.systemd, "\udcff"), *((service.launchd, char) for char in "\udcff\r\x1b\uffff")],
    ids=lambda value: getattr(value, "__name__", ascii(value)),
)
def test_a_character_that_the_format_cannot_hold_is_refused(describe, char):
    for command, value in ((f"/{char}", "/"), ("/", f"/{char}")):
        with pytest.raises(OrtcacheError, match="cannot hold the character"):
            describe([command], {"A": value})


@SYSTEMD
def test_a_unit_is_replaced_through_its_link_and_keeps_its_mode(unit, old_unit, systemctl):
    cli("daemon", "install", env=systemctl(0))
    assert unit.is_symlink() and "ExecStart" in old_unit.read_text()
    assert stat.S_IMODE(old_unit.stat().st_mode) == 0o640


def fill_the_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))


@SYSTEMD
@pytest.mark.parametrize(
    ("code", "env", "prepare", "cause"),
    [
        (1, {}, None, "systemctl exited with 1"),
        (0, {"ORTCACHE_DIR": "/\udcff"}, None, "cannot hold the character"),
        (0, {"PYTHONDONTWRITEBYTECODE": "1"}, fill_the_disk, "cannot be written: File too large"),
    ],
    ids=["systemctl fails", "not UTF-8", "no room"],
)
def test_a_failed_install_keeps_the_old_unit(unit, old_unit, systemctl, code, env, prepare, cause):
    done = cli("daemon", "install", code=1, env=systemctl(code) | env, preexec_fn=prepare)
    assert cause in done.stderr and "wrote" not in done.stdout
    assert unit.is_symlink() and os.listdir(old_unit.parent) == [old_unit.name]
    assert (old_unit.read_text(), stat.S_IMODE(old_unit.stat().st_mode)) == ("old", 0o640)


@SYSTEMD
def test_a_first_install_needs_no_running_service_manager(unit, systemctl):
    for _ in range(2):
        assert "once you are logged in" in cli("daemon", "install", env=systemctl(1)).stdout
        assert "ExecStart" in unit.read_text()


@SYSTEMD
def test_a_link_to_a_special_file_is_left_alone(old_unit):
    """A masked unit is a link to /dev/null."""
    old_unit.unlink()
    os.mkfifo(old_unit)
    assert "not a regular file" in cli("daemon", "install", "--no-enable", code=1).stderr
    assert old_unit.is_fifo()
