"""Says which facts of a request are free to differ, because they do not shape the artifact.

``_common/facts.py`` applies these rules, in the daemon to make the key and in a client to match a
ready record or a bundle. The lists in ``options`` and ``providers`` are their only source. A
client's rules free no fact that the key's do not, so whatever a client serves has the same key.

A rule is a prefix of ``name=value``. So "session.logid=" frees that option, and "config.ep." all
that begin so.
"""

from collections.abc import Collection, Sequence

from ortcache._common import environment
from ortcache._common.facts import VARIABLE
from ortcache._common.messages import Rules
from ortcache._common.protocol import CPU_PROVIDERS
from ortcache.compiler import options, provider_options, toolchain
from ortcache.compiler.ask import Provider
from ortcache.compiler.provider_options import description_of
from ortcache.config.names import BUILT_IN, short_name

# Base images and build arguments set variables such as CUDA_VERSION, and no library reads them.
VERSION_VARIABLES = tuple(
    f"{VARIABLE}{prefix}VERSION=" for prefix in environment.PREFIXES if prefix.endswith("_")
)
_UNREAD_VARIABLES = tuple(
    f"{VARIABLE}{name}=" for name in (*options.RUST_VARIABLES, *options.INSTALL_VARIABLES)
)
# Release 0.2.0 had these in its keys.
_FREED_LATER = (
    *VERSION_VARIABLES,
    *_UNREAD_VARIABLES,
    *(
        "CUDA.enable_cuda_graph",
        "Tensorrt.trt_cuda_graph_enable",
        "NvTensorRTRTX.enable_cuda_graph",
    ),
)
_SEEDED = "seeded="
_ALWAYS_FREE = (
    *(f"session.{name}=" for name in options.LOAD_ATTRIBUTES),
    *(f"config.{prefix}" for prefix in options.LOAD_ENTRIES),
    *(f"config.{name}={value}" for name, value in options.IDLE_ENTRIES.items()),
    *(VARIABLE + prefix for prefix in (*options.LOAD_VARIABLES, *options.PATH_VARIABLES)),
    *VERSION_VARIABLES,
    *_UNREAD_VARIABLES,
    *(f"absent.{short_name(name)}=" for name in BUILT_IN),
    *(f"{short_name(name)}." for name in CPU_PROVIDERS),
    # The daemon bypasses a seeded request if the model draws random numbers.
    _SEEDED,
)


def for_key(providers: Sequence[Provider], identified: Collection[str]) -> Rules:
    """``identified`` names the providers whose exact device is among the toolchain's facts."""
    accelerators = [provider for provider in providers if description_of(provider).accelerated]
    free = list(_ALWAYS_FREE)
    dropped: list[str] = []
    if not accelerators:
        others = (one for one in environment.PREFIXES if one not in options.GENERAL_VARIABLES)
        free += (VARIABLE + prefix for prefix in others)
    elif all(provider.name in identified for provider in accelerators):
        free += (VARIABLE + name for name in options.DEVICE_VARIABLES)
    for provider in accelerators:
        name, description = short_name(provider.name), description_of(provider)
        dropped += (f"{name}.{prefix}" for prefix in description.own_cache)
        free += (f"{name}.{prefix}" for prefix in provider_options.at_load(provider))
        if provider.name in identified:
            free.append(f"{name}.{provider_options.ORDINAL}=")
        if description.variables:  # the daemon has turned them into options
            free.append(VARIABLE + description.variables)
    return {
        "free": sorted({*free, *dropped}),
        "free_variables": list(options.SERVICE_VARIABLES),
        "dropped": sorted(dropped),
        "libraries": toolchain.patterns(providers),
        "drivers": {provider.name: description_of(provider).driver for provider in accelerators},
    }


def for_clients(
    of_key: Rules, providers: Sequence[Provider], env: Collection[str], *, is_random: bool
) -> Rules:
    """Narrow the key's rules to what a client may ignore, which cannot judge as the daemon does.

    ``env`` names the request's variables, and ``is_random`` is whether the model draws random
    numbers.
    """
    needed = [_SEEDED] if is_random else []
    for provider in providers:
        if prefix := description_of(provider).variables:
            # A provider heeds its own variables only if it has no option at all. So they count,
            # and if any is set, so does every option.
            needed.append(VARIABLE + prefix)
            if any(name.startswith(prefix) for name in env):
                needed.append(f"{short_name(provider.name)}.")
    return _without(of_key, tuple(needed))


def of_previous_release(of_key: Rules) -> Rules:
    """The rules by which release 0.2.0 took the facts of a request."""
    return {**_without(of_key, _FREED_LATER), "free_variables": []}


def _without(rules: Rules, prefixes: tuple[str, ...]) -> Rules:
    """The same rules, but with the facts that begin so no longer free."""
    return {**rules, "free": [rule for rule in rules["free"] if not rule.startswith(prefixes)]}
