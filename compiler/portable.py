"""The conditions under which a bundle's entry serves a request.

An app that uses a bundle has no daemon to decide which options shape the artifact. So the daemon
writes that decision into the entry, as facts to compare and as rules for collecting those facts.
``docs/reference/bundle-format.md`` specifies both, and ``client/_resolvers/bundles.py`` applies
them.
"""

import os
from typing import Any

import msgspec
from msgspec.structs import replace

from ortcache._common import bundle_format, facts, toolchain_facts
from ortcache.compiler import ask as asks
from ortcache.compiler import cpu_classes
from ortcache.compiler.ask import Ask, Provider, Runtime
from ortcache.compiler.devices import Devices
from ortcache.compiler.kinds import Kind
from ortcache.compiler.plan import Plan
from ortcache.config.names import short_name
from ortcache.config.settings import Settings
from ortcache.store.records import Model
from ortcache.workers.process import Pool, WorkerGroup

Json = dict[str, Any]
# ORT gives this name to the casts that it adds around a float16 operator.
_INSERTED_CAST = b"InsertedPrecisionFreeCast"


def conditions(plan: Plan, kind: Kind, model: Model, settings: Settings) -> Json:
    """Return the parts of an entry that say whom it serves and how it is loaded."""
    found = plan.conditions(kind, model)

    def is_file(value: str) -> bool:
        return value in plan.ask.digests or toolchain_facts.is_library(value)

    # A file that an option names may lie elsewhere for the app, which gives its own path.
    found["load_options"]["provider_options"] = [
        {k: os.path.basename(v) if is_file(v) else v for k, v in given.items()}
        for given in found["load_options"]["provider_options"]
    ]
    return {**found, "recipe": _recipe(plan, settings) if plan.ask.recipe else None}


def for_any_cpu(entry: Json, graph: bytes) -> Json:
    """Return the bundle entry for a portable artifact, so that it serves ordinary requests."""
    ignored = cpu_classes.ignored_by_portable(
        entry["toolchain"][facts.CPU_FACT], has_float16_casts=_INSERTED_CAST in graph
    )
    request = {name: value for name, value in entry["request"].items() if name != "portable"}
    return entry | {
        "portable": True,
        "request": request,
        "rules": entry["rules"] | {"cpu": ignored},
    }


def _recipe(plan: Plan, settings: Settings) -> Json:
    """Return the recipe as it is defined now, since the app may have no settings file."""
    defaults = asks.completed(Ask(recipe=plan.ask.recipe), settings)
    return {
        "name": plan.ask.recipe,
        "settings": bundle_format.settings_digest(),
        "quantizes": plan.quantize,
        "providers": [{"name": one.name, "options": one.options} for one in defaults.providers],
        "session_options": defaults.session_options,
        "config_entries": defaults.config_entries,
        "dimensions": defaults.dimensions,
    }


class Machine:
    """An interpreter or native library on this machine, which `verify` compares entries with."""

    def __init__(self, request: Json) -> None:
        """``request`` is that of a command, and has its variables."""
        self._workers, self._devices = WorkerGroup(Pool(), urgent=True), Devices()
        self._ask = asks.completed(asks.parse(request), Settings())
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
            if (
                app_chose_devices
                and provider.name not in self._runtime.providers
                and not provider.library
            ):
                return (
                    f"the plugin {short_name(provider.name)} is not installed as a package here, "
                    "so only a run of the app can tell"
                )
            chosen.append(provider if app_chose_devices else replace(provider, devices=()))
        body = msgspec.to_builtins(replace(ask, providers=tuple(chosen), runtime=self._runtime))
        here = facts.published(facts.of_request(body, rules))
        before, after = (
            {name: v for name, v in found.items() if name.startswith(("providers", "variable."))}
            for found in (entry["request"], here)
        )
        differing = (before, after) if before != after else facts.toolchain_mismatch(entry, body)  # type: ignore[arg-type]
        return differing and bundle_format.describe_mismatch(entry, *differing)[1]
