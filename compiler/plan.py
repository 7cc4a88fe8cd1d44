"""From a request to a plan: the facts that make up the key, and the options to build and load."""

import os
import re
from dataclasses import dataclass
from typing import Any

import xxhash
from msgspec.structs import replace

from ortcache.compiler import options, providers, toolchain
from ortcache.compiler.ask import Ask, Provider, Runtime, short_id
from ortcache.compiler.kinds import KINDS, LEVEL, Kind, Lead, LoadOptions
from ortcache.compiler.options import Bypass
from ortcache.compiler.providers import Description
from ortcache.config.names import BUILT_IN, CPU, SUFFIX, short_name
from ortcache.protocol import OrtcacheError, one_line
from ortcache.store.records import Model

# Raise it when artifacts are built differently, so that the old ones are no longer served.
RECIPE_VERSION = 1

FACTS_SHOWN = 3
_AZURE = "Azure" + SUFFIX


@dataclass(frozen=True)
class Plan:
    id: str
    facts: dict[str, str]
    label: str
    # Completed, with only the providers that ORT would use, and without the app's own caches.
    ask: Ask
    runtime: Runtime
    # The provider that decides the kind of artifact.
    lead: str
    description: Description
    # The kinds of artifact to try, in order.
    kinds: tuple[Kind, ...]
    quantize: bool
    # Whether a plain session needs other options than the app's own.
    alters_source: bool

    @property
    def is_slow(self) -> bool:
        """Whether an app does better to wait for the build than to load the source."""
        return self.quantize or self.kinds[0].compiles

    def kind_of(self, key: str, model: Model) -> Kind:
        """By the key, since the name that is stored with an artifact could be damaged."""
        return self.kinds[self.keys(model).index(key) if len(self.kinds) > 1 else 0]

    def key(self, kind: Kind, model: Model) -> str:
        text = f"{self.id} {model.structure} {model.weights}"
        if "unsorted" in model.traits:
            # ORT is likely to refuse it, so it must share no key with its sorted twin.
            text += f" {model.layout}"
        return xxhash.xxh3_128_hexdigest(os.fsencode(text + kind.key_suffix(model)))

    def keys(self, model: Model) -> tuple[str, ...]:
        return tuple([self.key(kind, model) for kind in self.kinds])

    def check(self, model: Model) -> None:
        if "compiled" in model.traits:
            raise Bypass("it is already compiled: it has EPContext nodes")
        if self.ask.seeded and "random" in model.traits:
            raise Bypass("set_seed was called, and an artifact would draw other random numbers")

    def source_options(self) -> LoadOptions:
        ask = self.ask
        return {
            "session_options": dict(ask.session_options),
            "config_entries": dict(ask.config_entries),
            "dimensions": ask.dimensions,
            "denotations": ask.denotations,
            "providers": [provider.name for provider in ask.providers],
            "provider_options": [dict(provider.options) for provider in ask.providers],
        }

    def load_options(self, kind: Kind, folder: str) -> LoadOptions:
        return kind.for_loading(self.source_options(), folder)

    def for_worker(self) -> "Plan":
        """Without what is applied at load, such as pointers into the app or a profile to write."""
        ask = replace(
            self.ask,
            session_options=options.shaping_attributes(self.ask),
            config_entries=options.shaping_entries(self.ask),
            providers=tuple(replace(p, options=_shaping(p)) for p in self.ask.providers),
        )
        return Plan(**{**vars(self), "ask": ask})


def make_plan(ask: Ask, runtime: Runtime, quantize: bool) -> Plan:
    """Raises Bypass, or OrtcacheError if the request cannot be met at all."""
    options.check(ask)
    if ask.version and ask.version != runtime.version:
        raise Bypass(
            f"the app has onnxruntime {ask.version}, and {ask.python} has {runtime.version}"
        )
    given = _usable(ask, runtime)
    chosen = tuple(map(_without_own_cache, given))
    ask = replace(ask, providers=chosen, runtime=runtime)
    active = [provider for provider in chosen if provider.name != _AZURE]
    if all(provider.name != CPU for provider in active):
        active.append(Provider(CPU))
    compiling = [provider for provider in active if KINDS[_described(provider).kinds[0]].compiles]
    if len(compiling) > 1:
        raise Bypass(f"{compiling[0].name} and {compiling[1].name} cannot share one artifact")
    for name in ask.env if compiling else ():
        if name.startswith("ORT_") and "CACHE" in name:
            raise Bypass(f"{name} sets up the provider's own cache; unset it")
    lead = next(iter(compiling or [p for p in active if p.name != CPU] or active))
    if not compiling and not quantize and ask.session_options.get(LEVEL) == 0:
        raise Bypass("with ORT_DISABLE_ALL there is no optimization to cache")
    facts = _recipe_facts(ask, active) | toolchain_facts(ask, runtime)
    if quantize:
        facts["quantize"] = f"int8 with {toolchain.quantizer()}"
    label = short_name(lead.name) + (f" ({ask.recipe})" if ask.recipe else "")
    alters_source = bool(ask.recipe) or chosen != given
    description = _described(lead)
    release = tuple(map(int, re.findall(r"\d+", runtime.version)[:2]))
    return Plan(
        short_id(facts),
        facts,
        label,
        ask,
        runtime,
        lead.name,
        description,
        tuple(KINDS[name](Lead(lead.name, description, release)) for name in description.kinds),
        quantize,
        alters_source,
    )


def toolchain_facts(ask: Ask, runtime: Runtime) -> dict[str, str]:
    plugins = [provider.library for provider in ask.providers if provider.library]
    return toolchain.facts(runtime, ask.env, map(_described, ask.providers), plugins)


def _usable(ask: Ask, runtime: Runtime) -> tuple[Provider, ...]:
    """The providers that are there. ORT adds the CPU itself, which some options must find so."""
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


def _described(provider: Provider) -> Description:
    return providers.KNOWN.get(provider.name, providers.PLUGIN)


def _without_own_cache(provider: Provider) -> Provider:
    description = _described(provider)
    kept = {k: v for k, v in provider.options.items() if not k.startswith(description.own_cache)}
    for name, value in kept.items():
        # OpenVINO takes a whole configuration as one option, as JSON or as the name of a file.
        hides = name == "load_config" and ("CACHE_DIR" in value or not value.startswith("{"))
        if hides or (name.startswith(description.opaque) and value not in ("", "0", "False")):
            raise Bypass(f"the provider option {name} refers to something the key cannot cover")
    return replace(provider, options=kept)


def _shaping(provider: Provider) -> dict[str, str]:
    at_load = _described(provider).at_load
    return {name: value for name, value in provider.options.items() if not name.startswith(at_load)}


def _recipe_facts(ask: Ask, active: list[Provider]) -> dict[str, str]:
    accelerated = any(_described(provider).accelerated for provider in active)
    tables: dict[str, dict[str, Any]] = {
        "session": options.shaping_attributes(ask),
        "config": options.shaping_entries(ask),
        "dimension": ask.dimensions,
        "denotation": ask.denotations,
        "variable": options.shaping_variables(ask, accelerated),
        "optimizer": dict.fromkeys(ask.disabled_optimizers, "disabled"),
        "devices": {p.name: p.devices for p in active if p.devices and p.name != CPU},
        **{short_name(provider.name): _shaping(provider) for provider in active},
    }
    return {
        "recipe version": str(RECIPE_VERSION),
        "providers": ", ".join(short_name(provider.name) for provider in active),
        **{f"{table}.{k}": str(v) for table, values in tables.items() for k, v in values.items()},
    }


def describe_change(before: dict[str, str], after: dict[str, str]) -> tuple[str, str]:
    """Why what was built under the first facts does not serve the second."""
    names = [
        name
        for name in after | before
        if before.get(name) != after.get(name) and name not in ("label", "hit")
    ]
    of_options = [name for name in names if not name.startswith(toolchain.PREFIX)]
    if (version := toolchain.PREFIX + "onnxruntime") in names:
        names = [version, *of_options]  # the rest of the toolchain goes with it
    elif "providers" in names:
        names = ["providers"]
    shown = [
        f"{name.removeprefix(toolchain.PREFIX)} is {one_line(after.get(name, 'not set'), 80)}, "
        f"and was {one_line(before.get(name, 'not set'), 80)}"
        for name in names[:FACTS_SHOWN]
    ]
    kind = "options" if of_options else "toolchain"
    return kind, f"the {kind} {'differ' if of_options else 'differs'}: {'; '.join(shown)}"
