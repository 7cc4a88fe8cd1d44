"""Describes the toolchain: what an artifact depends on besides the model and the options.

That is the build of onnxruntime, the CPU's features, and an accelerator's libraries, devices and
driver. ORT checks none of these on load, so the key must. No fact holds a path, a host name, a user
or the Python version, so that equal toolchains share artifacts across machines.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from ortcache import host
from ortcache._common import facts, toolchain_facts
from ortcache._common.signature import Signature, signature
from ortcache.compiler.ask import Ask, Provider, Runtime
from ortcache.compiler.provider_options import description_of

PREFIX = facts.TOOLCHAIN
# Takes a driver's name, and returns the GPUs that the driver shows to the app.
Gpus = Callable[[str], Sequence[str]]

cpu = functools.cache(host.cpu_features)


def stamp(runtime: Runtime) -> Signature | None:
    """Return a signature that changes when onnxruntime is reinstalled or its libraries change."""
    return signature(runtime.library or runtime.folder + "/capi")


def software(ask: Ask, runtime: Runtime) -> dict[str, str]:
    """Return the facts about onnxruntime, the CPU and the accelerators' libraries."""
    is_accelerated = any(description_of(provider).accelerated for provider in ask.providers)
    body = msgspec.to_builtins(replace(ask, runtime=runtime))
    found = toolchain_facts.software(
        body, cpu(), patterns(ask.providers) if is_accelerated else None
    )
    return {PREFIX + name: value for name, value in found.items()}


def patterns(providers: Iterable[Provider]) -> list[str]:
    """Return the globs for the libraries that belong to these providers' toolchain."""
    return sorted(
        {pattern for provider in providers for pattern in description_of(provider).libraries}
    )


def hardware(providers: Iterable[Provider], gpus: Gpus) -> tuple[dict[str, str], set[str]]:
    """Return the facts about the devices, and the providers whose exact device they identify."""
    found: dict[str, str] = {}
    identified = set()
    for provider in providers:
        description = description_of(provider)
        if not description.accelerated:
            continue
        listed = gpus(description.driver) if description.driver else ()
        device_facts, is_identified = toolchain_facts.hardware(
            msgspec.to_builtins(provider), listed
        )
        found |= device_facts
        if is_identified:
            identified.add(provider.name)
    return {PREFIX + name: value for name, value in found.items()}, identified


@functools.cache
def quantizer() -> str:
    """Return the versions of the daemon's own packages, since it runs the quantizer."""
    from importlib import metadata

    names = ("onnx", *metadata.packages_distributions().get("onnxruntime", ()))
    return ", ".join(f"{name} {metadata.version(name)}" for name in sorted(set(names)))
