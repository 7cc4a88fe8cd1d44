"""The C client takes the same facts as the Python client, and so is served by the same entries."""

import json
import random
import sys
from hashlib import blake2b, sha256

import pytest

from ortcache._common import facts, option_digests
from ortcache.compiler import portable
from ortcache.config.settings import Settings
from ortcache.store.records import Model
from ortcache.workers.c_api import located
from tests.compiler.test_matcher import AVAILABLE, planned, requests
from tests.support import native, nvidia
from tests.support.harness import LONG, ROOT, inside, run

SOURCE = ROOT / "tests/native/matcher.c"
MODEL = Model("/model.onnx", (), trusted=True, structure="s", weights="w")
# A native app has no other fields than these.
FIELDS = ("runtime", "env", "session_options", "config_entries", "dimensions", "denotations")
FIELDS += ("providers", "custom_ops", "opaque")
TOOLCHAIN = """import json, sys
from ortcache._common import facts
print(json.dumps(facts.of_toolchain(*json.loads(sys.argv[1]))))"""


@pytest.fixture(scope="module")
def matcher(built, tmp_path_factory):
    target = tmp_path_factory.mktemp("matcher") / "matcher"
    return native.compile_c(target, *native.SANITIZED, SOURCE, built / "core.a")


def from_c(matcher, pairs, start=run, **how):
    lines = "".join(json.dumps({"entry": entry, "ask": ask}) + "\n" for entry, ask in pairs)
    return list(map(json.loads, start(matcher, input=lines, **how).stdout.splitlines()))


def from_python(entry, ask):
    if differing := facts.mismatch(entry, ask):
        return facts.describe_change(*differing)[1]
    return facts.load_options(entry, ask)


def of_library(ask, library):
    runtime = ask["runtime"] | located(str(library))
    ask = {name: value for name, value in ask.items() if name in FIELDS}
    # The C API cannot set these.
    attributes = ask.get("session_options", {}).items()
    ask["session_options"] = {k: v for k, v in attributes if k != "enable_mem_reuse"}
    return ask | {"runtime": runtime}


def entry_for(ask):
    if not (plan := planned(ask | {"digests": option_digests.of_ask(ask)}, MODEL, lambda _: ())):
        return None
    return json.loads(json.dumps(portable.conditions(plan, plan.kinds[0], MODEL, Settings())))


def assert_same(matcher, pairs):
    """Return how many are served."""
    found = from_c(matcher, pairs)
    for (entry, ask), ours in zip(pairs, found, strict=True):
        theirs = from_python(entry, ask)
        if isinstance(theirs, str):
            assert ours == theirs, ask
            continue
        for name in ("graph_optimization_level", "enable_mem_reuse"):
            assert ours["session_options"].get(name) == theirs["session_options"].get(name)
        entries = ours["config_entries"] | ask.get("config_entries", {})
        assert entries == theirs["config_entries"]
        for name, default in (("providers", "CPUExecutionProvider"), ("provider_options", {})):
            assert (ours[name] or [default]) == theirs[name]
    return sum(isinstance(one, dict) for one in found)


def test_random_requests(matcher, monkeypatch):
    monkeypatch.setattr("ortcache._host.gpus", lambda _: ())
    pairs = []
    for both in requests(0, 3000 if LONG else 200):
        first, second = (of_library(ask, "/nowhere/libonnxruntime.so") for ask in both)
        if entry := entry_for(first):
            pairs += [(entry, first), (entry, second)]
    assert len(pairs) / 2 + 20 < assert_same(matcher, pairs) < len(pairs) - 20


def test_files_and_libraries(matcher, tmp_path):
    """Each change is to one file, and makes the same difference to both clients."""
    rng = random.Random(0)
    names = ["site/onnxruntime/capi/" + name for name in ("libonnxruntime.so.1", "libown.so.2")]
    names += ["site/onnxruntime/capi/libonnxruntime_providers_x.so", "bare/libonnxruntime.so"]
    names += ["sdk/libplugin.so", "sdk/libQnnHtp.so", "sdk/Other.DLL", "sdk/notes.so.txt"]
    names += ["path/libQnnCpu.so", "path/libbackend.so.1", "later/libQnnCpu.so", "ops.so", "a.json"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\3\0\0\0GNU\0" + rng.randbytes(rng.randrange(9000)))
    (tmp_path / names[0]).with_name("build_and_package_info.py").write_text("package_name = 'a-b'")
    (tmp_path / "path/libQnnLink.so").symlink_to(tmp_path / "sdk/libQnnHtp.so")
    options = {"backend_path": "libbackend.so.1", "config_file": f"{tmp_path}/a.json"}
    provider = {"name": "QNNExecutionProvider", "options": options | {"x": "true", "token": "abc"}}
    provider |= {
        "library": f"{tmp_path}/sdk/libplugin.so",
        "devices": [[1, 2]],
        "about": {"v": "1"},
    }
    variables = {"QNN_SDK": f"{tmp_path}/later:{tmp_path}/a.json", "QNN_MODE": "fast:/x"}
    base = {
        "runtime": {"version": "1.30.0", "build": "b", "providers": AVAILABLE},
        "env": variables | {"LD_LIBRARY_PATH": f"{tmp_path}/path::relative"},
        "providers": [provider],
        "custom_ops": [f"{tmp_path}/ops.so"],
    }
    asks = [of_library(base, tmp_path / name) for name in (names[0], names[3])]
    misses = 0
    for name in names:
        pairs = [(entry_for(ask), ask) for ask in asks]
        assert assert_same(matcher, pairs) == 2
        with (tmp_path / name).open("ab") as file:
            file.write(b"more")
        misses += 2 - assert_same(matcher, pairs)
    assert misses == 16
    provider["options"]["token"] = "a secret"
    assert "a secret" not in str(from_c(matcher, pairs)) and not assert_same(matcher, pairs)


def test_gpus_and_drivers(matcher, tmp_path):
    for device, files in {
        "drm/renderD128": {"vendor": "0x8086", "device": "0x56a0"},
        "accel/accel0": {"vendor": "0x1022", "device": "0x17f0", "driver/module/version": "2.1"},
    }.items():
        for name, text in files.items():
            (file := tmp_path / "class" / device / "device" / name).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_text(text + "\n")
    how = {"env": {"LD_LIBRARY_PATH": str(nvidia.write_libraries(tmp_path))}}

    def start(*command, **options):
        return inside([(tmp_path / "class", "/sys/class")], *command, **options)

    runtime = {"version": "1.30.0", "build": "b", "providers": AVAILABLE}
    seen = set()
    for more in (
        *({"options": {"device_id": number}} for number in ("1", "7", "first")),
        *({"devices": [ids]} for ids in ([0x1022, 0x17F0], [1, 2])),
    ):
        provider = {"name": "CUDAExecutionProvider", "options": {}} | more
        ask = of_library({"runtime": runtime, "providers": [provider]}, "/no/libonnxruntime.so")
        entry = entry_for(ask)
        job = json.dumps([ask, entry["rules"]])
        entry["toolchain"] = json.loads(start(sys.executable, "-c", TOOLCHAIN, job, **how).stdout)
        assert isinstance(found := from_c(matcher, [(entry, ask)], start, **how)[0], dict), found
        seen.add(str(entry["toolchain"]))
    assert len(seen) == 4


@pytest.mark.parametrize("flags", [(), ("-DWITHOUT_SHA_INSTRUCTIONS",)], ids=["quick", "plain"])
def test_the_hashes(built, tmp_path, flags):
    sources = (SOURCE, ROOT / "native/sha256.c", built / "core.a")
    program = native.compile_c(tmp_path / "matcher", *native.SANITIZED, *flags, *sources)
    (tmp_path / "data").write_bytes(data := random.Random(0).randbytes(700))
    expected = []
    for size in range(len(data) + 1):
        hashes = (sha256(data[:size]), sha256(data[size:]), blake2b(data[:size], digest_size=16))
        expected.append(" ".join(one.hexdigest() for one in hashes))
    assert run(program, tmp_path / "data").stdout.splitlines() == expected
