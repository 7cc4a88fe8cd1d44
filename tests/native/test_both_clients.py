"""One table of cases for the C client and the Python client, which must give the same outcomes.

In the table, `{dir}` is the folder in which the apps run.
"""

import json
import os
import shutil
import zlib
from dataclasses import dataclass, field

import pytest

from ortcache import _call
from ortcache._common import paths, protocol
from ortcache._resolvers import copies, records
from ortcache.daemon.copies import INVALID
from tests.native.clients import CLIENTS, QUICK, SLOW
from tests.support import native
from tests.support.graphs import external, layers, save, seeded
from tests.support.harness import ROOT, Cache, cli, run, tool, until

CONVERT = """import sys, onnxruntime
(options := onnxruntime.SessionOptions()).optimized_model_filepath = sys.argv[2]
onnxruntime.InferenceSession(sys.argv[1], options)"""
PRINT_PATHS = """#include <stdio.h>
#include "paths.h"
int main(void) {
    struct text root = {0}, reason = {0}, config = {0};
    if (add_cache_folder(&root)) is_unusable(text_of(&root), &reason);
    add_config_file(&config);
    printf("%s\\n%s\\n%s\\n", text_of(&root), text_of(&reason), text_of(&config));
}"""
NOT_UTF8 = os.fsdecode(b"caf\xe9")

HIT = ("hit", None)
STARTING = ("building", records.STARTING)
STORED = ("building", copies.STORED)
NOT_ALLOWED = ("bypassed", _call.BYTES_NOT_ALLOWED)
# The app got its session or its error from onnxruntime, and the client reported nothing.
UNSEEN = None


def too_quick(seconds):
    return "bypassed", protocol.too_quick(seconds, protocol.DEFAULT_MIN_SAVING)


@dataclass
class Case:
    # For each of the app's sessions, its argument and the expected state and reason.
    sessions: dict
    # A value of None unsets the variable.
    env: dict = field(default_factory=dict)
    load_seconds: float = SLOW
    # Only without a daemon: the cache folder, and how many copies of bytes it has afterwards.
    folder: str = "cache"
    copy_count: int = 0

    def __str__(self):
        return (
            ascii(self.env or next(iter(self.sessions))).replace("'", "") + f"-{self.load_seconds}s"
        )


FILE, BYTES = "path=built.onnx", "bytes=built.onnx"
# The daemon of `{dir}/home/.cache/ortcache` runs, and has artifacts for FILE and BYTES.
WITH_A_DAEMON = [
    Case({FILE: HIT, BYTES: HIT}, {"ORTCACHE_DISABLE": "", "ORTCACHE_BYTES": " Yes\t"}),
    Case({FILE: HIT, BYTES: HIT}, {"ORTCACHE_DISABLE": " OFF\n", "ORTCACHE_BYTES": "ON"}),
    Case({FILE: HIT, BYTES: NOT_ALLOWED}, {"ORTCACHE_DISABLE": " ", "ORTCACHE_BYTES": "off"}),
    Case({FILE: HIT, BYTES: NOT_ALLOWED}, {"ORTCACHE_DISABLE": "False", "ORTCACHE_BYTES": "yess"}),
    Case({FILE: HIT, BYTES: NOT_ALLOWED}, {"ORTCACHE_DISABLE": "0", "ORTCACHE_BYTES": "1\xa0"}),
    Case({FILE: HIT, BYTES: NOT_ALLOWED}, {"ORTCACHE_BYTES": None}),
    Case({FILE: UNSEEN, BYTES: UNSEEN}, {"ORTCACHE_DISABLE": " 1 "}),
    Case({FILE: UNSEEN}, {"ORTCACHE_DISABLE": "of"}),
    Case({FILE: UNSEEN}, {"ORTCACHE_DISABLE": "0\xa0"}),
    Case({FILE: HIT, BYTES: HIT}, {"ORTCACHE_DIR": "~/.cache/ortcache/"}),
    Case({FILE: HIT, BYTES: HIT}, {"ORTCACHE_DIR": "./home//.cache/./ortcache"}),
    Case({FILE: HIT, BYTES: HIT}, {"ORTCACHE_DIR": "link/../../home/.cache/ortcache"}),
    Case({FILE: HIT}, {"ORTCACHE_DIR": "", "XDG_CACHE_HOME": ""}),
    Case({FILE: HIT}, {"ORTCACHE_DIR": None, "XDG_CACHE_HOME": "{dir}/home/.cache/", "HOME": None}),
    Case(
        {
            "path={dir}/./built.onnx": HIT,
            "path=deep/../built.onnx": HIT,
            "path=link/../../built.onnx": HIT,
            "path=link/alias.onnx": HIT,
            # These do not load, although their normalized forms name a file that has an artifact.
            "path=absent/../built.onnx": UNSEEN,
            "path=built.onnx/": UNSEEN,
            "path=link/../built.onnx": UNSEEN,
            "path=model.ort": ("bypassed", _call.ORT_FILE),
            "path=MODEL.ORT": ("bypassed", _call.ORT_FILE),
            "bytes=model.ort": ("bypassed", _call.ORT_BYTES),
        }
    ),
    Case({"path=new.onnx": too_quick(QUICK), "bytes=new.onnx": too_quick(QUICK)}, {}, QUICK),
    Case(
        {"path=own/slow.onnx": ("building", protocol.slow_to_load()), "bytes=own/new.onnx": STORED}
    ),
]

# No daemon runs, and none comes up, so a session that waited for one would give another reason.
WITHOUT_A_DAEMON = [
    Case({FILE: STARTING, BYTES: STORED}, copy_count=1),
    Case({BYTES: STORED}, {"ORTCACHE_CONFIG": "{dir}/settings.toml"}, copy_count=1),
    Case({FILE: too_quick(QUICK), BYTES: too_quick(QUICK)}, load_seconds=QUICK),
    Case({FILE: too_quick(0.0426), BYTES: too_quick(0.0426)}, load_seconds=0.0426),
    Case(
        {FILE: STARTING, BYTES: ("bypassed", copies.UNJUDGED)},
        {"ORTCACHE_CONFIG": "{dir}/settings.toml"},
        load_seconds=QUICK,
    ),
    Case({FILE: STARTING, BYTES: STORED}, {"ORTCACHE_DIR": NOT_UTF8}, SLOW, NOT_UTF8, 1),
    Case({FILE: STARTING}, {"ORTCACHE_DIR": "claimed/"}, folder=f"claimed-{os.uname().nodename}"),
]


@pytest.fixture(scope="module")
def served(apps, tmp_path_factory):
    """The folder of WITH_A_DAEMON."""
    folder = tmp_path_factory.mktemp("served")
    built = save(seeded(0), folder / "built.onnx")
    save(seeded(1, width=33), folder / "new.onnx")
    (folder / "deep/er").mkdir(parents=True)
    (folder / "link").symlink_to("deep/er")
    (folder / "deep/er/alias.onnx").symlink_to(built)
    run(tool("native-apps"), "-c", CONVERT, built, folder / "model.ort")
    shutil.copy(folder / "model.ort", folder / "MODEL.ORT")
    cache = Cache(folder / "home/.cache/ortcache", folder / "absent.toml")
    try:
        cli("daemon", "start", env=cache.env)
        # Until a path has been built for a client, the daemon may want its load time first.
        sessions = (FILE, BYTES, "path=link/alias.onnx")
        for client in CLIENTS:
            until(lambda: apps.states(client, folder, sessions, {}) == [HIT] * 3)  # noqa: B023
        yield folder
    finally:
        cache.close()


def expected_of(case):
    return [outcome for outcome in case.sessions.values() if outcome is not UNSEEN]


@pytest.mark.parametrize("case", WITH_A_DAEMON, ids=str)
def test_with_a_daemon(apps, served, case):
    found = {}
    for number, client in enumerate(CLIENTS):
        # Each client gets models of its own where the first would otherwise have them built.
        save(seeded(2, width=2000 + 100 * number), served / client / "slow.onnx")
        save(seeded(3, width=3000 + 100 * number), served / client / "new.onnx")
        sessions = [one.replace("own/", f"{client}/") for one in case.sessions]
        loads, reported = apps.outcomes(client, served, sessions, case.env, case.load_seconds)
        assert [outcome[1:] for outcome in reported] == expected_of(case), client
        found[client] = loads, [path for path, state, _ in reported if state != "building"]
    assert found["c"] == found["python"]


@pytest.mark.parametrize("case", WITHOUT_A_DAEMON, ids=str)
def test_without_a_daemon(apps, tmp_path, case):
    found = {}
    for client in CLIENTS:
        folder = tmp_path / client
        save(seeded(0), folder / "built.onnx")
        (folder / "settings.toml").touch()
        (folder / "claimed").mkdir()
        (folder / "claimed" / paths.MACHINE).write_text("another machine\n")
        env = {"ORTCACHE_DIR": "{dir}/cache", paths.DAEMON_PYTHON: shutil.which("true")} | case.env
        _, reported = apps.outcomes(client, folder, case.sessions, env, case.load_seconds)
        root = folder / case.folder
        until(lambda: not paths.is_locked(str(root)))  # noqa: B023
        assert [outcome[1:] for outcome in reported] == expected_of(case), client
        journal = map(json.loads, (root / paths.JOURNAL).read_bytes().splitlines())
        notes = [(line["method"], sorted(line["params"])) for line in journal]
        names = [file.name for file in root.glob(f"{paths.COPIES}/*")]
        assert len(names) == case.copy_count and len(notes) == len(case.sessions)
        found[client] = notes, names
    assert found["c"] == found["python"]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_unusable_cache_folder(apps, path, client):
    root = f"{path}/cache"
    reason = f"{paths.unusable(root)}; {paths.NO_STORE_HINT}"
    sessions = (f"path={path}", f"bytes={path}")
    states = apps.states(client, path.parent, sessions, {"ORTCACHE_DIR": root})
    assert states == [("bypassed", reason)] * 2


def test_any_number_of_similar_models_share_their_copies(apps, tmp_path):
    """The models have one size and sample, and differ in a byte of their second or third block."""
    original = layers(0).SerializeToString()
    models = []
    for number in range(12):
        changed = bytearray(original)
        sampled = (250 if number % 2 else 200) * len(original) // copies.SAMPLES
        changed[sampled + 4 * (number + 1)] ^= 1
        models.append(bytes(changed))
        (tmp_path / f"{number}.onnx").write_bytes(changed)
    (stem,) = {copies._stem(model) for model in models}
    names = [f"{stem}{zlib.crc32(model)}.onnx" for model in models]
    # Other bytes have the first model's name, as if the two had one CRC.
    folder = tmp_path / "cache" / paths.COPIES
    folder.parent.mkdir(mode=0o700)
    folder.mkdir(mode=0o700)
    (folder / names[0]).write_bytes(original)
    names[0] = f"{stem}{zlib.crc32(models[0]) + 1}.onnx"
    env = {"ORTCACHE_DIR": str(folder.parent), paths.DAEMON_PYTHON: shutil.which("true")}
    sessions = [f"bytes={number}.onnx" for number in range(12)]

    assert apps.states("c", tmp_path, sessions[:10], env) == [STORED] * 10
    assert apps.states("python", tmp_path, sessions[10:], env) == [STORED] * 2
    for client in CLIENTS:
        _, reported = apps.outcomes(client, tmp_path, sessions, env)
        assert reported == [(str(folder / name), *STARTING) for name in names], client
    assert len(os.listdir(folder)) == 13
    until(lambda: not paths.is_locked(str(folder.parent)))


def test_bytes_that_need_external_data_are_written_once(apps, cache, tmp_path):
    save(external(layers(0)), tmp_path / "model.onnx")
    cli("daemon", "start")
    sessions = ["bytes=model.onnx"]
    assert apps.states("c", tmp_path, sessions, cache.env) == [STORED]
    until(lambda: not os.listdir(cache.root / paths.COPIES))
    for client in CLIENTS:
        assert apps.states(client, tmp_path, sessions, cache.env) == [("bypassed", INVALID)]
    assert not os.listdir(cache.root / paths.COPIES)


def test_a_daemon_of_release_0_2_judges_the_misses_of_the_c_client(apps, cache, path):
    """It gives no reply to `missed`, so the reason stays the one from the lookup."""
    old_ortcache = tool("ortcache-0.2.0", "ortcache")
    run(old_ortcache, "daemon", "start")
    sessions = (f"path={path}", f"bytes={path}")
    assert apps.states("c", path.parent, sessions, cache.env)[0][0] == "building"
    until(lambda: apps.states("c", path.parent, sessions, cache.env) == [HIT] * 2)
    assert json.loads(run(old_ortcache, "status", "--json").stdout)["daemon"]["version"] == "0.2.0"


def test_every_spelling_leads_to_the_same_folder_and_settings(tmp_path, monkeypatch):
    """These only print their paths, so the table can name real home folders."""
    sources = (ROOT / f"native/{name}.c" for name in ("files", "json", "paths", "text"))
    program = native.compile_text(tmp_path / "paths", PRINT_PATHS, *sources, "-fsanitize=undefined")
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/er")
    (tmp_path / "file").touch()
    (tmp_path / "sealed").mkdir(mode=0o500)
    spellings = ["", ".", "..", "a//b/./c/", "link/x", "link/../x", "absent/../link/x", "link/.."]
    spellings += ["~", "~/", "~/x", "~root", "~root/x", "~no-such-user/x", " x ", NOT_UTF8]
    spellings += [f"/{tmp_path}/x", "/", "/..", "file", "file/x/y", "sealed", "sealed/x", "/proc/x"]
    node = os.uname().nodename
    for number, claim in enumerate(
        ("{node}\n{root}\n", "other\n{root}\n", "{node}\n/elsewhere\n", "{node}\n{root}", "")
    ):
        (root := tmp_path / f"shared{number}").mkdir()
        (root / paths.MACHINE).write_text(claim.format(node=node, root=root))
        monkeypatch.setenv("ORTCACHE_DIR", f"{root}/./")
        assert paths.cache_dir() == (f"{root}-{node}" if number else str(root))
        spellings.append(f"{root}/./")
    monkeypatch.chdir(tmp_path)
    own, xdg = ("ORTCACHE_DIR", "ORTCACHE_CONFIG"), ("XDG_CACHE_HOME", "XDG_CONFIG_HOME")
    for home in (f"{tmp_path}/link/", "", None):
        for names in (own, xdg):
            for spelling in spellings:
                for name in (*own, *xdg, "HOME"):
                    monkeypatch.delenv(name, raising=False)
                for name in names:
                    monkeypatch.setenv(name, spelling)
                if home is not None:
                    monkeypatch.setenv("HOME", home)
                root = paths.cache_dir()
                expected = f"{root}\n{paths.unusable(root) or ''}\n{paths.config_file()}\n"
                assert run(program).stdout == expected, (home, names, spelling)
