"""Which machines share a key. The flags are those that Linux shows for these CPUs."""

import json

import msgspec
import pytest

from ortcache._common import facts
from ortcache.compiler import cpu_classes
from ortcache.compiler.ask import Ask, Provider, Runtime
from ortcache.compiler.plan import make_plan
from ortcache.config.names import BUILT_IN, SUFFIX
from tests.native.sanitized import built  # noqa: F401
from tests.native.test_matcher import assert_same, entry_for, matcher, of_library  # noqa: F401

NEHALEM = "x86_64 smep sse sse2 sse4_1 sse4_2 ssse3"
HASWELL = f"{NEHALEM} avx avx2 f16c fma"
ZEN2 = f"{HASWELL} sse4a sme"
ALDER_LAKE = f"{HASWELL} avx_vnni"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512dq avx512vl avx512cd"
ICE_LAKE = f"{SKYLAKE} avx512_vnni avx512vbmi avx512_vbmi2 avx512ifma avx512_bitalg"
ZEN4 = f"{ICE_LAKE} avx512_bf16 avx512_vpopcntdq sse4a"
SAPPHIRE = f"{ICE_LAKE} avx512_bf16 avx512_fp16 avx_vnni amx_bf16 amx_int8 amx_tile"
N1 = "aarch64 asimd asimddp asimdhp asimdrdm fphp"
WINDOWS = "AMD64 avx avx2 sse2"
EXACT = {"config_entries": {cpu_classes.QUANT_PRECISION: "1"}}


def named(name, **options):
    return {"providers": (Provider(name + SUFFIX, options),)}


@pytest.fixture
def plan_on(monkeypatch):
    def planned(cpu, version="1.30.0", machine=None, kernel="6.1", **fields):
        monkeypatch.setattr("ortcache.compiler.toolchain.cpu", lambda: cpu)
        monkeypatch.setattr("ortcache.host.kernel_release", lambda: kernel)
        monkeypatch.setattr("ortcache._host.accelerators", lambda: f"0x1:0x2 {kernel}, 0x3:0x4 1.0")
        runtime = Runtime(version, "onnxruntime", "b", "/nowhere/x", BUILT_IN, machine=machine)
        return make_plan(Ask("python", **fields), runtime, quantize=False)

    return planned


@pytest.mark.parametrize(
    ("one", "other", "how", "is_shared"),
    [
        (HASWELL, ZEN2, {}, True),
        (HASWELL, ALDER_LAKE, {}, True),
        (SKYLAKE, ZEN4, {}, True),
        (ZEN4, SAPPHIRE, {}, True),
        (NEHALEM, HASWELL, {}, False),
        (ZEN2, ZEN4, {}, False),
        (ZEN4, f"{ZEN4} avx_next", {}, False),
        (ICE_LAKE, ZEN4, EXACT, True),
        (SKYLAKE, ZEN4, EXACT, False),
        (HASWELL, ALDER_LAKE, EXACT, False),
        (HASWELL, ZEN2, {"version": "1.99.0"}, True),
        (ICE_LAKE, ZEN4, {"version": "1.99.0"}, False),
        (N1, "aarch64 asimd", {}, False),
        (f"{N1} sve", f"{N1} sve sveaes", {}, True),
        (N1, f"{N1} sme", {}, False),
        (f"{WINDOWS} AuthenticAMD-25-1-1", f"{WINDOWS} GenuineIntel-6-85-7", {}, True),
        (f"{WINDOWS} GenuineIntel-6-85-4", f"{WINDOWS} GenuineIntel-6-85-7", EXACT, False),
        ("AMD64 sse2 AuthenticAMD-25-1-1", "AMD64 sse2 GenuineIntel-6-85-7", {}, False),
        (SKYLAKE, ZEN4, named("CUDA"), True),
        (ZEN2, ZEN4, named("CUDA"), False),
        (NEHALEM, ZEN4, named("Tensorrt"), True),
        (NEHALEM, ZEN4, named("QNN"), True),
        (N1, ZEN4, named("QNN"), False),
        (NEHALEM, ZEN4, named("OpenVINO", device_type="GPU.1"), True),
        (HASWELL, ZEN2, named("OpenVINO", device_type="CPU"), True),
        (ICE_LAKE, ZEN4, named("OpenVINO", device_type="CPU"), False),
        (ICE_LAKE, ZEN4, named("OpenVINO", device_type="AUTO:GPU,CPU"), False),
        (ICE_LAKE, ZEN4, {"providers": (Provider("Unknown", library="/no/plugin.so"),)}, False),
    ],
)
def test_classes(plan_on, one, other, how, is_shared):
    first, second = plan_on(one, **how), plan_on(other, **how)
    assert (first.id == second.id) == is_shared
    theirs, ours = (facts.narrowed(p.toolchain, first.rules, "6.1") for p in (first, second))
    assert (theirs == ours) == is_shared, "a bundle's entry disagrees with the key"


def test_an_engine_does_not_depend_on_the_kernel(plan_on):
    for name, is_shared in (("QNN", True), ("OpenVINO", True), ("CUDA", False)):
        plans = [plan_on(ZEN4, kernel=kernel, **named(name)) for kernel in ("6.1", "6.8.0-x")]
        assert (plans[0].id == plans[1].id) == is_shared
        assert len({one.previous_id for one in plans}) == 2


def test_an_app_under_rosetta(plan_on):
    ids = [plan_on("arm64 Apple M1", machine=one).id for one in (None, "arm64", "x86_64")]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("name", "is_free"),
    [
        *((f"ORT_{end}", True) for end in ("SERVICE_HOST", "SERVICE_PORT", "PORT", "HOME")),
        *((f"ORT_SERVER_{end}", True) for end in ("SERVICE_PORT_HTTP", "PORT_80_TCP_ADDR")),
        *((name, False) for name in ("ORT_SUPPORT_X", "ORT_DISABLE_FLASH_ATTENTION", "ORT_NEW")),
    ],
)
def test_variables(plan_on, name, is_free):
    with_it, without = plan_on(ZEN4, env={name: "1"}), plan_on(ZEN4)
    assert (with_it.id == without.id) == is_free
    assert with_it.previous_id != without.previous_id


def test_both_clients_apply_the_rules_alike(matcher):  # noqa: F811
    runtime = msgspec.to_builtins(Runtime("1.30.0", "", "b", "", BUILT_IN))
    ask = of_library({"runtime": runtime}, "/no/libonnxruntime.so")
    entry = entry_for(ask)
    pairs = [(entry, ask | {"env": {name: "1"}}) for name in ("ORT_A_PORT", "ORT_SUPPORT_X")]
    for flags, rule in ((" sse4a avx512_fp16", None), (" avx_next", None), (" avx_next", [""])):
        changed = json.loads(json.dumps(entry))
        changed["toolchain"][facts.CPU_FACT] += flags
        changed["rules"]["cpu"] = rule or entry["rules"]["cpu"]
        pairs.append((changed, ask))
    assert assert_same(matcher, pairs) == 3
