"""Whatever a ready record or a bundle serves has the same key and load options at the daemon."""

import json
import random

import pytest

from ortcache._common import facts
from ortcache.compiler import portable
from ortcache.compiler.ask import parse
from ortcache.compiler.options import Bypass
from ortcache.compiler.plan import make_plan
from ortcache.config.names import SUFFIX
from ortcache.config.settings import Settings
from ortcache.store.records import Model
from tests.support.harness import LONG, app, tool

AVAILABLE = [name + SUFFIX for name in ("CPU", "Azure", "CUDA", "Tensorrt", "OpenVINO")]
RUNTIME = {"version": "1.30.0", "package": "p", "build": "b", "folder": "/nowhere/onnxruntime"}
# For each table of an ask: names that are in the key, that apply at load, and that bypass.
TABLES = {
    "session_options": {
        "graph_optimization_level": [0, 1, 99],
        "execution_order": [1],
        "intra_op_num_threads": [1, 2],
        "enable_cpu_mem_arena": [False],
        "enable_mem_reuse": [False],
        "optimized_model_filepath": ["/saved.onnx"],
    },
    "config_entries": {
        "session.disable_prepacking": ["0", "1"],
        "session.intra_op.allow_spinning": ["0", "1"],
        "session.load_model_format": ["ONNX", "ORT"],
        "ep.context_enable": ["0", "1"],
        "session.of_a_later_release": ["1"],
    },
    "dimensions": {"batch": [1, 2]},
    "denotations": {"DATA_BATCH": [1, 2]},
    "env": {
        **{name: ["1", "a secret"] for name in ("ORT_NEW", "MLAS_NEW", "OV_NEW", "ORT_LOGGING")},
        **{name: ["1.2", "12.4"] for name in ("ORT_VERSION", "CUDA_VERSION")},
        "CUDA_VISIBLE_DEVICES": ["0", "1"],
        "LD_LIBRARY_PATH": ["/nowhere", "/elsewhere"],
        "ORT_TENSORRT_FP16_ENABLE": ["0", "1"],
        "ORT_LOAD_CONFIG_FROM_MODEL": ["1"],
    },
}
PROVIDERS = {
    "CPU": {"arena_extend_strategy": ["kSameAsRequested"]},
    "Azure": {},
    "CUDA": {"device_id": ["0", "1"], "use_tf32": ["0", "1"], "user_compute_stream": ["7"]},
    "Tensorrt": {"trt_fp16_enable": ["True", "true"], "trt_engine_cache_path": ["/own"]},
    "OpenVINO": {"device_type": ["CPU", "GPU"], "cache_dir": ["/own"]},
    "CoreML": {},  # it is not available
    "Unheard": {},
}
FIELDS = {"seeded": True, "unrecorded": True, "opaque": ["call"], "disabled_optimizers": ["Fold"]}


def toggle(rng, table, choices):
    name = rng.choice(list(choices))
    if table.pop(name, None) is None or rng.random() < 0.5:
        table[name] = rng.choice(choices[name])


def changed(rng, ask, steps):
    ask = json.loads(json.dumps(ask))
    for _ in range(steps):
        providers, roll = ask["providers"], rng.random()
        if roll < 0.55:
            table = rng.choice([*TABLES, "env"])
            toggle(rng, ask.setdefault(table, {}), TABLES[table])
        elif roll < 0.65:
            name = rng.choice(list(FIELDS))
            if ask.pop(name, None) is None:
                ask[name] = FIELDS[name]
        elif roll < 0.8 or not providers:
            name = rng.choice(list(PROVIDERS)) + SUFFIX
            ask["providers"] = [one for one in providers if one["name"] != name]
            if ask["providers"] == providers:
                ask["providers"].insert(rng.randint(0, 1), {"name": name, "options": {}})
        elif choices := PROVIDERS[(one := rng.choice(providers))["name"].removesuffix(SUFFIX)]:
            toggle(rng, one["options"], choices)
    return ask


def requests(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        lead = rng.choice([[], [], ["CUDA"], ["Tensorrt", "CUDA"], ["OpenVINO"]])
        providers = [{"name": name + SUFFIX, "options": {}} for name in lead]
        empty = {"python": "python", "runtime": RUNTIME | {"providers": AVAILABLE}}
        first = changed(rng, empty | {"providers": providers}, rng.randint(0, 4))
        yield first, changed(rng, first, rng.randint(1, 2))


def planned(ask, model, gpus):
    try:
        plan = make_plan(parsed := parse(ask), parsed.runtime, quantize=False, gpus=gpus)
        plan.check(model)
    except Bypass:
        return None
    return plan


@pytest.mark.parametrize("models", [[], ["H100", "H100"], ["H100", "A100"]], ids=str)
@pytest.mark.parametrize("traits", [(), ("random",)], ids=str)
def test_what_an_entry_serves_has_its_key(monkeypatch, traits, models):
    monkeypatch.setattr("ortcache._host.gpus", gpus := lambda driver: models)
    # Searching the system's folders for providers' libraries would take most of the time.
    monkeypatch.setattr("ortcache._host.LIBRARY_FOLDERS", ())
    model = Model("/model.onnx", (), trusted=True, structure="s", weights="w", traits=traits)
    served = refused = 0
    for first, second in requests(len(models), 5000 if LONG else 400):
        if not (plan := planned(first, model, gpus)):
            continue
        kind = plan.kinds[0]
        of_record = plan.conditions(kind, model)
        for entry in (of_record, portable.conditions(plan, kind, model, Settings())):
            entry = json.loads(json.dumps(entry))
            assert facts.mismatch(entry, first) is None
            assert "a secret" not in json.dumps(entry)
            if facts.mismatch(entry, second):
                refused += 1
                continue
            served += 1
            other = planned(second, model, gpus)
            assert other, (first, second)
            assert other.key(other.kinds[0], model) == plan.key(kind, model), (first, second)
            if not plan.description.accelerated:
                assert facts.load_options(entry, second) == other.load_options(kind, "")
    assert min(served, refused) > 100


def test_the_keys_of_release_0_2_are_still_found():
    code = """import json, sys
from ortcache.compiler.ask import parse
from ortcache.compiler.plan import make_plan
from ortcache.store.records import Model
model = Model("/model.onnx", (), trusted=True, structure="s", weights="w")
plans = [make_plan(ask := parse(body), ask.runtime, False) for body in json.load(sys.stdin)]
print(json.dumps([[plan.keys(model), plan.facts] for plan in plans]))"""
    model = Model("/model.onnx", (), trusted=True, structure="s", weights="w")
    asks = [ask for _, ask in requests(0, 150) if planned(ask, model, lambda _: ())]
    moved = 0
    earlier = app(tool("ortcache-0.2.0"), code, input=json.dumps(asks))
    for ask, (keys, their_facts) in zip(asks, earlier, strict=True):
        plan = planned(ask, model, lambda _: ())
        assert set(keys) <= set(plan.keys(model)), ask
        has_version = any(name.endswith("_VERSION") for name in their_facts)
        assert (plan.facts | plan.toolchain != their_facts) == has_version
        moved += has_version
    assert moved
