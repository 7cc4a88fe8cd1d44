"""`ortcache run` from installations that LD_PRELOAD cannot name, or that others cannot read."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import ortcache
from ortcache import host
from ortcache._common import paths
from ortcache.cli import preload
from tests.support import native
from tests.support.harness import ROOT, cli, program, run

# `ortcache run`, with other folders for root's copies, so that the machine's own are left alone.
RUN = """import os
from ortcache.cli import main, preload
preload._ROOTS_FOLDERS = os.environ["XDG_DATA_HOME"], os.environ["XDG_RUNTIME_DIR"]
main.main()"""


def install(folder):
    """Returns the command, which must be run in that folder."""
    shutil.copytree(Path(ortcache.__file__).parent, folder / "ortcache")
    return sys.executable, "-c", RUN, "run"


@pytest.fixture
def places(monkeypatch):
    """The first and the second choice for a copy. Other users cannot enter tmp_path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as public:
        os.chmod(public, 0o755)
        for name in (names := ("XDG_DATA_HOME", "XDG_RUNTIME_DIR")):
            monkeypatch.setenv(name, f"{public}/{name}")
        yield [Path(public, name) for name in names]


@pytest.mark.parametrize("name", ["a b", "a:b", "$LIB"])
def test_a_path_with_special_characters(cache, path, tmp_path, places, name):
    command = install(tmp_path / name)
    cli("build", path, "--python", native.library())
    app = native.compile_c(
        tmp_path / "app", ROOT / "tests/native/session.c", *native.linked_with_ort()
    )
    done = run(*command, "--require-hit", "--", app, path, cwd=tmp_path / name)
    assert done.stderr == "" and len(list(places[0].glob("ortcache/*/*.so"))) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch to another user")
def test_a_user_who_cannot_read_the_installation_sees_nothing(cache, tmp_path, places):
    (home := tmp_path / "home").mkdir(mode=0o700)
    drop = (program("setpriv"), "--reuid=54321", "--regid=54321", "--clear-groups")
    strict = ("sh", "-c", 'umask 077; exec "$@"', "sh")
    script = "id -u; grep -c libortcache_preload /proc/self/maps > /dev/null"
    done = run(*strict, *install(home), "--", *drop, "sh", "-c", script, cwd=home)
    assert (done.stdout, done.stderr) == ("54321\n", "")


def test_a_copy_is_repaired_and_never_lies_where_others_can_write(cache, tmp_path, places):
    command, how = install(tmp_path / "a b"), {"cwd": tmp_path / "a b"}
    first, second = places
    run(*command, "true", **how)
    (copy,) = first.glob(f"ortcache/*/{preload.NAME}")
    copy.write_bytes(b"damaged")
    assert run(*command, "true", **how).stderr == ""
    (first / "ortcache").chmod(0o1777)
    run(*command, "true", **how)
    assert list(second.glob(f"ortcache/*/{preload.NAME}"))
    second.chmod(0o777)
    done = run(*command, "--summary", "env", **how)
    assert "LD_PRELOAD" not in done.stdout and "no safe copy" in done.stderr


def test_an_ordinary_user_copies_into_the_home_folder(tmp_path, monkeypatch):
    """This also runs as root, which otherwise takes another branch."""
    shutil.copytree(paths.NATIVE, tmp_path / "a b")
    monkeypatch.setattr(paths, "NATIVE", str(tmp_path / "a b"))
    monkeypatch.setattr(host, "user_id", lambda: os.geteuid() or 54321)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    assert preload.library().startswith(f"{tmp_path}/home/.local/share/ortcache/")
