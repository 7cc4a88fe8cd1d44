"""Turns a request into a plan: the facts behind the key, and the options to build and load.

A plan does not depend on the model. Its id is the hash of a flat table of facts about the options
and the toolchain, and an artifact's key is the hash of that id and the model's content. The facts
are readable text, so that `explain` can say which one changed.
"""

import dataclasses
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from ortcache import host
from ortcache._common import defects, facts
from ortcache._common.messages import Conditions, LoadOptions, Rules
from ortcache._common.protocol import LEVEL, OrtcacheError
from ortcache.compiler import (
    cpu_classes,
    legacy_keys,
    options,
    provider_options,
    providers,
    rules,
    toolchain,
)
from ortcache.compiler.ask import Ask, Provider, Runtime, short_id
from ortcache.compiler.kinds import KINDS, Kind, MainProvider, PortableGraph
from ortcache.compiler.legacy_keys import LegacyPlan
from ortcache.compiler.options import Bypass
from ortcache.compiler.provider_options import description_of
from ortcache.compiler.providers import Description
from ortcache.config.names import BUILT_IN, CPU, SUFFIX, short_name
from ortcache.store.records import Document, Model

# Raise this when artifacts are built differently, so that the old ones are no longer served.
RECIPE_VERSION = 1

_AZURE = "Azure" + SUFFIX
# The facts that do not concern what a provider is able to do.
_SESSION_FACTS = (
    *("session.", "config.", "dimension.", "denotation.", "optimizer."),
    *("recipe version", "quantize", "custom_ops.", "portable"),
)


@dataclass(frozen=True)
class Plan:
    """How to build and load the artifacts for one request, for any model."""

    id: str
    facts: dict[str, str]
    # The whole toolchain, of which ``facts`` has only what makes a difference.
    toolchain: dict[str, str]
    label: str
    # The completed request, with only the providers that ORT would use, and without the options for
    # their own caches.
    ask: Ask
    # The same providers with their options as the app gave them.
    given: tuple[Provider, ...]
    runtime: Runtime
    # The provider that decides the kind of artifact.
    main_provider: MainProvider
    # The kinds of artifact that this provider can have, best first.
    kinds: tuple[Kind, ...]
    quantize: bool
    # Which facts of the request were left out of the id.
    rules: Rules
    # The setting ``build.prepacked_weights``.
    prepacking: str = "auto"
    # The id in release 0.2.0, if that differs. It counted some facts that shape nothing.
    previous_id: str | None = None
    legacy: LegacyPlan | None = None
    # The result of ``abilities.py``, or None if it has not run yet, and its id in the index.
    abilities: dict[str, Any] | None = None
    abilities_id: str = ""
    # Why the toolchain cannot load what it saves, with the remedy. Until ``abilities`` is known,
    # this is only a suspicion.
    defect: str | None = None

    @property
    def description(self) -> Description:
        return self.main_provider.description

    @property
    def usable_kinds(self) -> tuple[Kind, ...]:
        """The kinds of artifact that the toolchain is not known to fail at."""
        names = (self.abilities or {}).get("kinds")
        return tuple(kind for kind in self.kinds if names is None or kind.name in names)

    @property
    def is_slow(self) -> bool:
        """Whether a plain load is so slow that an app should wait for the build instead."""
        return not self.defect and (self.quantize or self.usable_kinds[0].compiles)

    @property
    def competes(self) -> bool:
        """Whether a build would take device memory from the app, or slow it for nothing."""
        own = next((p.options for p in self.ask.providers if p.name == self.main_provider.name), {})
        is_on_cpu = self.description.on_cpu in list(own.items()) and not self.defect
        return self.description.accelerated and not is_on_cpu

    @property
    def releases_memory(self) -> bool:
        """Whether apps take the time to give back the memory in which ORT packed the weights."""
        return self.prepacking == "always" and not self.description.accelerated

    @property
    def folder_kind(self) -> Kind | None:
        """The kind for the provider's own cache folder, if apps can be lent one."""
        if self.defect or self.quantize or self.description.mixes_up_shapes:
            return None
        return next((kind for kind in self.usable_kinds if kind.loads_source), None)

    @property
    def timing_cache_id(self) -> str:
        """The name of the timing cache, which all models of this toolchain share."""
        return short_id([self.main_provider.name, self.toolchain])

    @property
    def own_folders(self) -> list[Path]:
        """The app's own cache folders for the provider, which may hold a timing cache."""
        own = self.main_provider.options_in(self.source_options(own_cache=True))
        names = (*self.description.timing_cache_options, *self.description.folder_options)
        return [Path(own[name]) for name in names if os.path.isabs(own.get(name, ""))]

    def kind_of(self, key: str, model: Model) -> Kind:
        """Return an artifact's kind by its key, because its stored kind could be damaged."""
        return self.candidates(model)[key] if self.description.accelerated else self.kinds[0]

    def key(self, kind: Kind, model: Model) -> str:
        return _key(self.id, model, kind.key_suffix(model))

    def previous_key(self, kind: Kind, model: Model) -> str | None:
        """Return the key in release 0.2.0, if that differs."""
        return self.previous_id and _key(self.previous_id, model, kind.key_suffix(model))

    def keys(self, model: Model) -> tuple[str, ...]:
        """Return the keys under which an artifact for this model may be stored, best first."""
        if self.description.accelerated:
            return tuple(self.candidates(model))
        return tuple(_key(one, model, "") for one in (self.id, self.previous_id) if one)

    def candidates(self, model: Model) -> dict[str, Kind]:
        """Map each possible key to its kind: the current keys, then those of earlier releases."""
        found = {self.key(kind, model): kind for kind in self.kinds}
        for kind in self.kinds:
            if previous := self.previous_key(kind, model):
                found[previous] = kind
            if self.legacy and kind.name in self.legacy.kinds:
                suffix = ""
                if kind.loads_source:
                    path = model.path if self.legacy.by_path else ""
                    suffix = f" {model.layout} {path}"
                found.setdefault(_key(self.legacy.id, model, suffix), kind)
        return found

    def check(self, model: Model) -> None:
        """Raise Bypass if this model cannot be cached under this plan."""
        if "compiled" in model.traits:
            raise Bypass("it is already compiled: it has EPContext nodes")
        if self.ask.seeded and "random" in model.traits:
            raise Bypass("set_seed was called, and an artifact would draw other random numbers")

    def source_options(self, own_cache: bool = False) -> LoadOptions:
        """Return a new copy of the options for a plain session of the source."""
        ask = self.ask
        chosen = self.given if own_cache else ask.providers
        return {
            "session_options": dict(ask.session_options),
            "config_entries": dict(ask.config_entries),
            "dimensions": ask.dimensions,
            "denotations": ask.denotations,
            "providers": [provider.name for provider in chosen],
            "provider_options": [dict(provider.options) for provider in chosen],
        }

    def load_options(self, kind: Kind, folder: str) -> LoadOptions:
        return kind.for_loading(self.source_options(), folder)

    def faster_options(self) -> LoadOptions:
        """Return the options with which to load the source, if its artifact gains nothing."""
        return self.kinds[-1].for_speed(self.source_options(own_cache=True))

    def for_worker(self) -> "Plan":
        """Return the plan without the load-time options, such as pointers or profiling."""
        chosen = (replace(p, options=provider_options.for_worker(p)) for p in self.ask.providers)
        ask = replace(
            self.ask,
            session_options=options.shaping_attributes(self.ask),
            config_entries=options.shaping_entries(self.ask),
            providers=tuple(chosen),
        )
        return dataclasses.replace(self, ask=ask)

    def conditions(self, kind: Kind, model: Model) -> Conditions:
        """Return what a client needs to tell that an artifact serves it, and to load it."""
        is_random = "random" in model.traits
        narrowed = rules.for_clients(self.rules, self.given, self.ask.env, is_random=is_random)
        asked = msgspec.to_builtins(replace(self.ask, providers=self.given))
        return {
            "request": facts.published(facts.of_request(asked, narrowed)),
            "toolchain": dict(self.toolchain),
            "rules": narrowed,
            "load_options": self.for_worker().load_options(kind, ""),
        }

    def knowing(self, abilities: dict[str, Any] | None) -> "Plan":
        """Return the plan with this result of ``abilities.py``, and the defect that it implies."""
        names = [provider.name for provider in self.ask.providers]
        suspected = defects.suspected(self.runtime.folder, names)
        plan = dataclasses.replace(self, abilities=abilities, defect=None)
        if abilities is None:
            return dataclasses.replace(plan, defect=suspected)
        if plan.usable_kinds:
            return plan
        # A defect that was recognized comes with its remedy, so it is the better message.
        return dataclasses.replace(plan, defect=suspected or str(abilities.get("problem")))


def make_plan(
    ask: Ask,
    runtime: Runtime,
    quantize: bool,
    gpus: toolchain.Gpus = lambda _: (),
    probes: Callable[[str], Document | None] = lambda _: None,
    prepacking: str = "auto",
) -> Plan:
    """Plan a request. Raises Bypass, or OrtcacheError if it cannot be met at all."""
    options.check(ask)
    if ask.version and ask.version != runtime.version:
        raise Bypass(
            f"the app has onnxruntime {ask.version}, and {ask.python} has {runtime.version}"
        )
    given = _usable(ask, runtime)
    translated = tuple(provider_options.with_variables(provider, ask.env) for provider in given)
    chosen = tuple(provider_options.without_own_cache(one, ask.digests) for one in translated)
    ask, active = replace(ask, providers=chosen, runtime=runtime), _active(chosen)
    hardware, identified = toolchain.hardware(active, gpus)
    key_rules = rules.for_key(active, identified)
    main_provider = _main_provider(ask, active, runtime, key_rules["free"])
    kinds = tuple(KINDS[name](main_provider) for name in main_provider.description.kinds)
    if main_provider.description.accelerated or cpu_classes.depends_on_integer_kernels(ask):
        ask = replace(ask, portable=False)
    elif ask.portable:
        kinds = (PortableGraph(main_provider),)
    whole = hardware | toolchain.software(ask, runtime)
    cpu, kernel = whole[facts.CPU_FACT], host.kernel_release()
    key_rules["cpu"] = cpu_classes.ignored_flags(cpu, ask, active, main_provider.release)
    if kinds[0].compiles and kernel and any(kernel in value for value in hardware.values()):
        key_rules["kernel"] = kernel
    others = {"recipe version": str(RECIPE_VERSION)}
    if quantize:
        others["quantize"] = f"int8 with {toolchain.quantizer()}"
    if prepacking != "auto" and not main_provider.description.accelerated:
        others["prepacked weights"] = prepacking
    found = _request_facts(ask, key_rules) | others | facts.narrowed(whole, key_rules, kernel)
    previous = _request_facts(ask, rules.of_previous_release(key_rules)) | others | whole
    legacy = None
    # Release 0.1.0 ignored TensorRT's variables, so its artifacts are wrong for an app that sets
    # any. It bypassed all requests whose options name a file.
    if main_provider.description.accelerated and translated == given and not ask.digests:
        legacy = legacy_keys.plan(ask, _active(given), main_provider.name, runtime, quantize)
    plan = Plan(
        id=short_id(found),
        facts=found,
        toolchain=whole,
        label=short_name(main_provider.name) + (f" ({ask.recipe})" if ask.recipe else ""),
        ask=ask,
        given=given,
        runtime=runtime,
        main_provider=main_provider,
        kinds=kinds,
        quantize=quantize,
        rules=key_rules,
        prepacking=prepacking,
        previous_id=short_id(previous) if previous != found and not ask.portable else None,
        legacy=legacy,
        abilities_id=short_id({k: v for k, v in found.items() if not k.startswith(_SESSION_FACTS)}),
    )
    if kinds[0].compiles:
        stored = probes(plan.abilities_id)
        plan = plan.knowing(stored.body if stored else None)
    else:
        # Only a provider that compiles is tested on the tiny model.
        plan = plan.knowing({})
    if not (plan.is_slow or plan.defect) and ask.session_options.get(LEVEL) == 0:
        raise Bypass("with ORT_DISABLE_ALL there is no optimization to cache")
    return plan


def is_key_of(keys: tuple[str, ...], plan_id: str, model: Model) -> bool:
    """Whether these are the model's keys under a plan of which only the id is left.

    It is False for a provider whose only kind of artifact is a cache folder.
    """
    return _key(plan_id, model, "") in keys


def _key(plan: str, model: Model, suffix: str) -> str:
    text = f"{plan} {model.structure} {model.weights}"
    if "unsorted" in model.traits:
        # ORT is likely to refuse this model, so it must not share a key with a sorted equivalent.
        text += f" {model.layout}"
    return xxhash.xxh3_128_hexdigest(os.fsencode(text + suffix))


def _active(chosen: tuple[Provider, ...]) -> list[Provider]:
    """Return the providers that can be assigned nodes, which always include the CPU."""
    active = [provider for provider in chosen if provider.name != _AZURE]
    if all(provider.name != CPU for provider in active):
        active.append(Provider(CPU))
    return active


def _main_provider(
    ask: Ask, active: list[Provider], runtime: Runtime, free: list[str]
) -> MainProvider:
    """Choose the provider that compiles, or else the first that is not the CPU, or the CPU."""
    compiling = [
        provider for provider in active if KINDS[description_of(provider).kinds[0]].compiles
    ]
    if len(compiling) > 1:
        raise Bypass(f"{compiling[0].name} and {compiling[1].name} cannot share one artifact")
    if compiling:
        for name in ask.env:
            is_cache = "CACHE" in name or "EP_CONTEXT" in name
            is_free = (facts.VARIABLE + name).startswith(tuple(free))
            if name.startswith(("ORT_", "XLNX_")) and is_cache and not is_free:
                raise Bypass(f"{name} sets up the provider's own cache; unset it")
    main_provider = next(iter(compiling or [p for p in active if p.name != CPU] or active))
    description = description_of(main_provider)
    release = tuple(map(int, re.findall(r"\d+", runtime.version)[:2]))
    has_shapes = any(map(main_provider.options.get, description.shape_options))
    return MainProvider(
        name=main_provider.name,
        description=description,
        release=release,
        compiles_at_run=description.compiles_at_run and not has_shapes,
    )


def _usable(ask: Ask, runtime: Runtime) -> tuple[Provider, ...]:
    """Return the requested providers that are available, or the CPU if none is.

    The CPU is not appended, because ORT refuses ``session.disable_cpu_ep_fallback`` if the CPU is
    named.
    """
    usable: dict[str, Provider] = {}
    for provider in ask.providers:
        if provider.name in runtime.providers or provider.library:
            if provider.name not in providers.KNOWN and not provider.library:
                raise Bypass(f"ortcache does not know how to cache for {provider.name}")
            usable.setdefault(provider.name, provider)
        elif provider.name not in BUILT_IN and not ask.strict:
            raise Bypass(f"{provider.name} is not a known provider")
    if ask.strict and ask.providers and not usable:
        raise OrtcacheError(
            f"{ask.providers[0].name} is not available to {ask.python}, "
            f"which has {', '.join(map(short_name, runtime.providers))}",
            "name the app's own interpreter with --python",
        )
    return tuple(usable.values()) or (Provider(CPU),)


def _request_facts(ask: Ask, key_rules: Rules) -> dict[str, str]:
    if not key_rules["drivers"]:
        # A caller in another language may send any variable, but only these matter to the CPU.
        general = {k: v for k, v in ask.env.items() if k.startswith(options.GENERAL_VARIABLES)}
        ask = replace(ask, env=general)
    return facts.of_request(msgspec.to_builtins(ask), key_rules)
