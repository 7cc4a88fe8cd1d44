"""The types of the messages between client and daemon, as in ``docs/reference/protocol.md``.

Both ends annotate their dictionaries with these, so mypy catches a misspelt key. The client imports
this module only for type checking. The daemon also validates what it receives, with the structs of
``daemon/messages.py``, and a test compares their fields with these.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from ortcache._common.signature import Seen, Signature

State = Literal["hit", "building", "failed", "bypassed"]
# The names under which `status` counts misses. docs/troubleshooting/misses.md explains each.
MissKind = Literal[
    "new", "changed", "options", "toolchain", "lost", "evicted", "damaged",
    "small", "no gain", "unmeasured", "building", "reading", "changing", "claimed",
    "elsewhere", "crashed", "invalid", "failed", "bypassed",
]  # fmt: skip
# For each path in a request: the signature that the app finds there, or None if there is no file.
Sees = dict[str, Signature | None]


class _Runtime(TypedDict):
    version: str
    package: str
    build: str
    folder: str
    providers: list[str]


class Runtime(_Runtime, total=False):
    """The onnxruntime that an app has loaded."""

    library: str | None
    machine: str


class PluginFields(TypedDict, total=False):
    """What describes a provider that was registered from a library."""

    library: str | None
    devices: list[list[int]]
    ordinals: list[int]
    about: dict[str, str]


class Provider(PluginFields, total=False):
    name: str
    options: dict[str, str]


class Ask(TypedDict, total=False):
    """An app's configuration: its onnxruntime, its providers and its options."""

    python: str | None
    env: dict[str, str]
    runtime: Runtime
    site: str | None
    version: str | None
    library: str | None
    numpy_site: str | None
    providers: list[Provider]
    options: dict[str, str]
    session_options: dict[str, bool | int | str]
    config_entries: dict[str, str]
    dimensions: dict[str, int]
    denotations: dict[str, int]
    disabled_optimizers: list[str]
    custom_ops: list[str]
    digests: dict[str, str]
    opaque: list[str]
    unrecorded: bool
    seeded: bool
    recipe: str | None
    strict: bool
    optional: bool
    portable: bool


class LoadOptions(TypedDict):
    session_options: dict[str, Any]
    config_entries: dict[str, str]
    dimensions: dict[str, int]
    denotations: dict[str, int]
    providers: list[str]
    provider_options: list[dict[str, str]]


class HelloReply(TypedDict):
    protocol: int
    version: str
    pid: int


class LookupParams(TypedDict, total=False):
    """Of ``lookup`` and ``peek``."""

    path: str
    ask: Ask
    wait: bool | float | None
    implicit: bool
    hold: bool
    measures: bool
    borrows: bool
    retry: bool
    sees: Sees


class Confirmation(TypedDict):
    source: str
    folder: str


class Loan(TypedDict):
    key: str
    folder: str
    load_options: LoadOptions
    files: tuple[Seen, ...]
    is_filled: bool


class LookupReply(TypedDict, total=False):
    state: State
    artifact: str | None
    load_options: LoadOptions | None
    reason: str | None
    miss: str | None
    source_options: LoadOptions
    # Of a hit.
    key: str
    folder: str
    plain_seconds: float
    confirm: Confirmation | None
    added_metadata: str
    release_memory: bool
    waited: str
    files: tuple[Seen, ...] | list[Seen]
    holds: str
    marks: str
    # Of the methods for commands.
    measured: Any
    sent_bytes: int
    damaged: bool
    entry: dict[str, Any]
    source: tuple[Seen, ...]
    places: dict[str, str]
    # Of a miss.
    hint: str | None
    min_saving: float
    outlook: str
    faster_options: LoadOptions
    # For an accelerator.
    loan: Loan
    in_use: str
    warning: str


class LoadedParams(TypedDict, total=False):
    path: str
    key: str
    saved: float
    error: str | None
    alone: bool


class MissedParams(TypedDict, total=False):
    path: str | None
    reason: str | None
    ask: Ask
    sees: Sees
    seconds: float | None


class MissedReply(TypedDict):
    """The final outcome of a session, for a client that sends ``missed`` as a request."""

    state: State
    reason: str
    quick: bool


class KeepParams(TypedDict, total=False):
    ask: Ask
    size: int
    seconds: float | None
    name: str
    wait: float | None


class KeepReply(TypedDict, total=False):
    reason: str | None
    deleted: list[str]


class SummaryLine(TypedDict):
    """What a client appends to the files in ORTCACHE_REPORT, for `ortcache run`."""

    session: bool
    path: str | None
    # Of a model that was passed as bytes.
    size: int | None
    ask: Ask | None
    state: State
    reason: str | None
    saved: float | None
    miss: str | None
    quick: bool
    waited: str | None
    bundle: str | None
    unbundled: str | None


class _Rules(TypedDict):
    free: list[str]
    dropped: list[str]
    libraries: list[str]
    drivers: dict[str, str]


class Rules(_Rules, total=False):
    """How to turn a request into facts. ``docs/reference/bundle-format.md`` explains each field."""

    free_variables: list[str]
    cpu: list[str]
    kernel: str


class Conditions(TypedDict):
    """What a ready record or a bundle's entry requires of a request, and how it is then loaded."""

    rules: Rules
    request: dict[str, str]
    toolchain: dict[str, str]
    load_options: LoadOptions


class RecordEntry(Conditions):
    # The artifact's files with their signatures, and the daemon's reply for a hit on it.
    files: list[Seen]
    reply: LookupReply


class Record(TypedDict):
    """A file in the folder of ready records. ``_resolvers/records.py`` explains it."""

    version: str
    store: list[int]
    path: str
    model: tuple[Seen, ...]
    entries: list[RecordEntry]
