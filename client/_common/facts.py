"""The one answer to "is this the same request?", for keys, ready records and bundles.

A request and its toolchain are described as a flat list of ``name=value`` facts. The daemon decides
which facts shape an artifact, and writes that down as ``Rules`` (``compiler/rules.py``). It hashes
the facts that remain into the key, and stores them with the rules in records and bundles. A client
takes its own facts by the same rules, and only compares.

The names of the facts are part of every key, and of the format of bundles.
"""

from __future__ import annotations

import os

from ortcache import _host
from ortcache._common import toolchain_facts
from ortcache._common.protocol import CPU_PROVIDERS, LEVEL, one_line, option_files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from ortcache._common.messages import Ask, Conditions, LoadOptions, MissKind, Provider, Rules

    Facts = dict[str, str]

TOOLCHAIN, VARIABLE = "toolchain.", "variable."
CPU_FACT = TOOLCHAIN + "cpu"
ENABLE_ALL = 99
# A reason names at most this many facts.
SHOWN = 3
_CPU, _AZURE = CPU_PROVIDERS
# The tables of an ask, each with the prefix of its facts.
_TABLES = {
    "session_options": "session.",
    "config_entries": "config.",
    "dimensions": "dimension.",
    "denotations": "denotation.",
    "env": VARIABLE,
}
# These fields say who builds, or have facts of their own. Any other is a fact, known or not.
_SPECIAL_FIELDS = (
    *("python", "site", "numpy_site", "version", "strict", "runtime", "recipe", "providers"),
    *("library", "optional", "disabled_optimizers", "opaque", "custom_ops", "digests", *_TABLES),
)


def usable(ask: Ask) -> list[Provider]:
    """The providers that ORT would not skip."""
    available = ask["runtime"]["providers"]
    providers = ask.get("providers", ())
    return [one for one in providers if one["name"] in available or one.get("library")]


def of_request(ask: Ask, rules: Rules) -> Facts:
    """The facts of an ask, without those that the rules leave free to differ."""
    fields: Mapping[str, Any] = ask
    chosen, digests = usable(ask), ask.get("digests", {})
    names = dict.fromkeys([*(one["name"] for one in chosen if one["name"] != _AZURE), _CPU])
    found: dict[str, Any] = {
        "providers": ", ".join(map(toolchain_facts.short_name, names)),
        f"session.{LEVEL}": ENABLE_ALL,
        **{name: value for name, value in fields.items() if value and name not in _SPECIAL_FIELDS},
        **{f"optimizer.{name}": "disabled" for name in ask.get("disabled_optimizers", ())},
        **{f"call.{name}": "used" for name in ask.get("opaque", ())},
    }
    for number, library in enumerate(ask.get("custom_ops", ()), 1):
        found[f"custom_ops.{number}"] = digests.get(library, "missing")
    for table, prefix in _TABLES.items():
        for name, value in fields.get(table, {}).items():
            # An accelerator's variables may name library folders, which the toolchain covers.
            if table == "env" and rules["drivers"]:
                value = toolchain_facts.portable_variable(value)
            found[prefix + name] = value
    for provider in ask.get("providers", ()):
        short = toolchain_facts.short_name(provider["name"])
        if provider not in chosen:
            found[f"absent.{short}"] = "named"
            continue
        for name, value in provider.get("options", {}).items():
            found[f"{short}.{name}"] = digests.get(value) or toolchain_facts.portable_option(value)
        # ORT starts every device that is chosen, but not every plugin that is only named.
        if provider.get("devices") and provider["name"] not in CPU_PROVIDERS:
            found[f"devices.{short}"] = len(provider["devices"])
    for name in ask.get("env", ()):
        if any(part in f"{name}=" for part in rules.get("free_variables", ())):
            del found[VARIABLE + name]
    free = tuple(rules["free"])
    return {name: str(v) for name, v in found.items() if not f"{name}={v}".startswith(free)}


def of_toolchain(ask: Ask, rules: Rules) -> Facts:
    """The facts of the onnxruntime, the libraries and the hardware that this process has."""
    ask = {**ask, "providers": usable(ask)}
    patterns = rules["libraries"] if rules["drivers"] else None
    found = toolchain_facts.software(ask, _host.cpu_features(), patterns)
    for provider in ask["providers"]:
        if (driver := rules["drivers"].get(provider["name"])) is not None:
            found |= toolchain_facts.hardware(provider, _host.gpus(driver) if driver else ())[0]
    return {TOOLCHAIN + name: value for name, value in found.items()}


def narrowed(toolchain: Facts, rules: Rules, kernel: str) -> Facts:
    """Remove the CPU flags and the kernel release that the rules say make no difference.

    ``kernel`` is the kernel release of the machine that ``toolchain`` describes.
    """
    found = dict(toolchain)
    if CPU_FACT in found:
        machine, *flags = found[CPU_FACT].split(" ")
        ignored = tuple(rules.get("cpu", ()))
        kept = (flag for flag in flags if not f"{flag} ".startswith(ignored))
        found[CPU_FACT] = " ".join([machine, *kept])
    if rules.get("kernel"):
        for name, value in found.items():
            found[name] = ", ".join(one.removesuffix(f" {kernel}") for one in value.split(", "))
    return found


def published(facts: Facts) -> Facts:
    """As a record or a bundle has them. A variable may hold a secret, so most become digests."""
    return {name: _digest(v) if name.startswith(VARIABLE) else v for name, v in facts.items()}


def mismatch(entry: Conditions, ask: Ask) -> tuple[Facts, Facts] | None:
    """None if a record's or a bundle's entry serves this ask.

    Otherwise the entry's facts and the ask's: those of the request, or else of the toolchain.
    """
    if option_files(ask):
        from ortcache._common import option_digests

        ask = {**ask, "digests": option_digests.of_ask(ask)}
    if (found := published(of_request(ask, entry["rules"]))) != entry["request"]:
        return entry["request"], found
    return toolchain_mismatch(entry, ask)


def toolchain_mismatch(entry: Conditions, ask: Ask) -> tuple[Facts, Facts] | None:
    rules = entry["rules"]
    theirs = narrowed(entry["toolchain"], rules, rules.get("kernel", ""))
    ours = narrowed(of_toolchain(ask, rules), rules, _host.kernel_release())
    return None if theirs == ours else (theirs, ours)


def load_options(entry: Conditions, ask: Ask) -> LoadOptions:
    """The options with which this app is to load an entry that serves it."""
    return with_apps_options(entry["load_options"], ask, tuple(entry["rules"]["dropped"]))


def with_apps_options(stored: LoadOptions, ask: Ask, dropped: tuple[str, ...] = ()) -> LoadOptions:
    """Add all that the app has set, but for the optimization level and these provider options."""
    given = {name: v for name, v in ask.get("session_options", {}).items() if name != LEVEL}
    attributes = stored["session_options"] | given
    if not given.get("enable_cpu_mem_arena", True) and "enable_mem_reuse" not in given:
        # Artifacts are loaded without planned reuse only because the arena reuses memory too.
        attributes.pop("enable_mem_reuse", None)
    chosen: list[Provider] = usable(ask) or [{"name": _CPU}]
    return {
        **stored,
        "session_options": attributes,
        "config_entries": stored["config_entries"] | ask.get("config_entries", {}),
        "providers": [provider["name"] for provider in chosen],
        "provider_options": [_options_without(provider, dropped) for provider in chosen],
    }


def describe_change(before: Facts, after: Facts) -> tuple[MissKind, str]:
    """Why what was built under the first facts does not serve the second: a kind, and a reason."""
    names = [
        name
        for name in after | before
        if before.get(name) != after.get(name) and name not in ("label", "hit")
    ]
    of_options = [name for name in names if not name.startswith(TOOLCHAIN)]
    if (version := TOOLCHAIN + "onnxruntime") in names:
        names = [version, *of_options]  # the rest of the toolchain goes with it
    elif "providers" in names:
        names = ["providers"]
    changes = "; ".join(
        f"{_subject(name)} {_change(shown(name, before), shown(name, after))}"
        for name in names[:SHOWN]
    )
    if of_options:
        return "options", f"the options differ: {changes}"
    return "toolchain", f"the toolchain differs: {changes}"


def shown(name: str, values: Mapping[str, str]) -> str | None:
    """A fact's or an option's value for a reason. Reasons are logged, so secrets become digests."""
    from ortcache._common import log

    value = values.get(name)
    may_be_secret = name.startswith(VARIABLE) or log.is_secret(name)
    return _digest(value) if value and may_be_secret and not value.startswith("sha256:") else value


def _subject(name: str) -> str:
    """The value of the fact "onnxruntime" starts with that word, so its name would be repeated."""
    return "the runtime" if name == TOOLCHAIN + "onnxruntime" else name.removeprefix(TOOLCHAIN)


def _options_without(provider: Provider, dropped: tuple[str, ...]) -> dict[str, str]:
    short, given = toolchain_facts.short_name(provider["name"]), provider.get("options", {})
    return {name: v for name, v in given.items() if not f"{short}.{name}".startswith(dropped)}


def _digest(value: str) -> str:
    """A small number or a switch is no secret, and stays readable."""
    if len(value) <= 5 and (value.isdecimal() or value.lower() in ("", "true", "false")):
        return value
    import hashlib  # it loads OpenSSL, which few apps then need

    return f"sha256:{hashlib.sha256(os.fsencode(value)).hexdigest()[:16]}"


def _change(before: str | None, after: str | None) -> str:
    """Of long lists, such as the CPU's instruction sets, this names only the words that differ."""
    old, new = ((text or "").split() for text in (before, after))
    if min(len(old), len(new)) > 6 and set(old) != set(new):
        words = {
            "has": [word for word in new if word not in old],
            "lacks": [word for word in old if word not in new],
        }
        parts = (f"{verb} {one_line(' '.join(some), 80)}" for verb, some in words.items() if some)
        return " and ".join(parts)
    now, then = (one_line("not set" if text is None else text, 80) for text in (after, before))
    return f"is {now}, and was {then}"
