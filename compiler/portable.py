"""The conditions under which a bundle's entry serves a request.

An app that uses a bundle has no daemon to decide which options shape the artifact. So the daemon
writes that decision into the entry, as facts to compare and as rules for collecting those facts.
``docs/bundles.md`` specifies both, and ``client/bundle.py`` applies them.
"""

import os
from typing import Any

import msgspec
from msgspec.structs import replace

from ortcache import bundle, environment, facts, surroundings
from ortcache.compiler import ask as asks
from ortcache.compiler import options, provider_options, toolchain
from ortcache.compiler.ask import Ask, Provider, Runtime
from ortcache.compiler.devices import Devices
from ortcache.compiler.kinds import Kind
from ortcache.compiler.plan import Plan
from ortcache.compiler.provider_options import described
from ortcache.config.names import BUILT_IN, short_name
from ortcache.config.settings import Settings
from ortcache.protocol import CPU_PROVIDERS
from ortcache.store.records import Model
from ortcache.workers.process import Pool, WorkerGroup

Json = dict[str, Any]


def conditions(plan: Plan, kind: Kind, model: Model, settings: Settings) -> Json:
    """Return the parts of an entry that say whom it serves and how it is loaded."""
    rules = _rules(plan, model)
    asked = msgspec.to_builtins(replace(plan.ask, providers=plan.given))
    load_options = plan.for_worker().load_options(kind, "")
    load_options["provider_options"] = [
        {k: os.path.basename(v) if surroundings.is_library(v) else v for k, v in given.items()}
        for given in load_options["provider_options"]
    ]
    return {
        "request": facts.of_request(asked, rules),
        "toolchain": {k: v for k, v in plan.facts.items() if k.startswith(toolchain.PREFIX)},
        "rules": rules,
        "recipe": _recipe(plan, settings) if plan.ask.recipe else None,
        "load_options": load_options,
    }


def _rules(plan: Plan, model: Model) -> Json:
    """Return which facts may differ (``free``), and which provider options are not applied."""
    accelerators = [one for one in plan.given if described(one).accelerated]
    # A provider reads its own variables only if it has no options. So those variables always count,
    # and while one is set, so does every option of that provider.
    own = tuple(filter(None, (described(one).variables for one in accelerators)))
    variables = [*options.LOAD_VARIABLES, *options.PATH_VARIABLES]
    variables += (one for one in plan.free_variables if one not in own)
    # Base images and build arguments set these, and no library reads them.
    variables += (f"{prefix}VERSION=" for prefix in environment.PREFIXES if prefix[-1] == "_")
    if not accelerators:
        variables += (one for one in environment.PREFIXES if one not in options.GENERAL_VARIABLES)
    free = [
        *(f"session.{name}=" for name in options.LOAD_ATTRIBUTES),
        *(f"config.{prefix}" for prefix in options.LOAD_ENTRIES),
        *(f"config.{name}={value}" for name, value in options.IDLE_ENTRIES.items()),
        *(f"variable.{prefix}" for prefix in variables),
        *(f"absent.{short_name(name)}=" for name in BUILT_IN),
        *(f"{short_name(name)}." for name in CPU_PROVIDERS),
    ]
    if "random" not in model.traits:
        free.append("seeded=")
    dropped = []
    for one in accelerators:
        name, description = short_name(one.name), described(one)
        dropped += [f"{name}.{prefix}" for prefix in description.own_cache]
        if description.variables and any(v.startswith(description.variables) for v in plan.ask.env):
            continue
        prefixes = [*provider_options.at_load(one), *description.own_cache]
        if one.name in plan.known_devices:
            prefixes.append(f"{provider_options.ORDINAL}=")
        free += [f"{name}.{prefix}" for prefix in prefixes]
    return {
        "free": sorted(set(free)),
        "dropped": sorted(dropped),
        "libraries": toolchain.patterns(plan.ask.providers),
        "drivers": {one.name: described(one).driver for one in accelerators},
    }


def _recipe(plan: Plan, settings: Settings) -> Json:
    """Return the recipe as it is defined now, since the app may have no settings file."""
    defaults = asks.completed(Ask(recipe=plan.ask.recipe), settings)
    return {
        "name": plan.ask.recipe,
        "settings": bundle.settings_digest(),
        "quantizes": plan.quantize,
        "providers": [{"name": one.name, "options": one.options} for one in defaults.providers],
        "session_options": defaults.session_options,
        "config_entries": defaults.config_entries,
        "dimensions": defaults.dimensions,
    }


class Machine:
    """An interpreter on this machine with the current variables, which `verify` compares with."""

    def __init__(self, python: str) -> None:
        self._workers, self._devices = WorkerGroup(Pool(), urgent=True), Devices()
        self._ask = Ask(python, environment.current())
        found = self._workers.probe(asks.interpreter(self._ask))
        self._runtime = msgspec.convert(found["runtime"], Runtime)

    def mismatch(self, entry: Json) -> str | None:
        """Return why an app with the entry's model and options would miss it here, or None."""
        stored, rules = entry["load_options"], entry["rules"]
        named = tuple(map(Provider, stored["providers"], stored["provider_options"]))
        ask = replace(self._ask, providers=named)
        ask = self._devices.completed(ask, self._runtime, self._workers)
        chosen = []
        for provider in ask.providers:
            app_chose_devices = f"devices.{short_name(provider.name)}" in entry["request"]
            chosen.append(provider if app_chose_devices else replace(provider, devices=()))
        body = msgspec.to_builtins(replace(ask, providers=tuple(chosen), runtime=self._runtime))
        here = facts.of_request(body, rules) | facts.of_toolchain(body, rules)
        of_machine = ("providers", "variable.", toolchain.PREFIX)
        before, after = (
            {name: value for name, value in found.items() if name.startswith(of_machine)}
            for found in (entry["request"] | entry["toolchain"], here)
        )
        return None if before == after else facts.describe_change(before, after)[1]
