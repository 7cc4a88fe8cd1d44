"""Resolves each request to its plan, and caches the result.

Every lookup needs a plan, but making one can take a worker to ask an interpreter or a driver. So a
plan is reused until it expires, or until onnxruntime, its settings or its options' files change.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from ortcache._common import option_digests
from ortcache._common.messages import State
from ortcache._common.protocol import OrtcacheError, option_files
from ortcache._common.signature import COARSE_TICK_SECONDS, Seen, Signature, signature, unchanged
from ortcache.compiler import ask as asks
from ortcache.compiler import toolchain
from ortcache.compiler.ask import Ask, Runtime
from ortcache.compiler.devices import Devices
from ortcache.compiler.options import Bypass
from ortcache.compiler.plan import Plan, make_plan
from ortcache.config.reading import LiveSettings
from ortcache.config.settings import Settings
from ortcache.store.records import Document, Model
from ortcache.workers.process import Pool, WorkerError, WorkerGroup

# A failed request is cached this long, so that a broken interpreter is not started for each model.
REFUSAL_SECONDS = 30.0
# Drivers and libraries outside onnxruntime can change unnoticed, so an accelerator's plan expires.
ACCELERATED_SECONDS = 60.0
MAX_TARGETS = 512
# These failures say nothing about the request, so they are not cached.
_TRANSIENT_ERRORS = ("killed", "memory", "cancelled")

# A request as JSON.
AskJson = dict[str, Any]
# The state and the reason to answer with.
Refusal = tuple[State, str]
# An interpreter's onnxruntime, with its ``toolchain.stamp``.
Probed = tuple[Runtime, Signature | None]


@dataclass(frozen=True)
class Target:
    """A request in its stored form, with either its plan or the reason why it has none."""

    ask: Document
    plan: Plan | None
    refusal: Refusal | None = None
    hint: str | None = None
    # What the target was made from. It is out of date once one of these changes.
    runtime: Runtime | None = None
    stamp: Signature | None = None
    option_files: tuple[Seen, ...] = ()
    settings: Settings | None = None
    expires: float = math.inf
    # The interpreter's description of its onnxruntime, to be stored, if it had to be asked.
    probe: Document | None = None

    def keys(self, model: Model | None) -> tuple[tuple[str, ...], Refusal | None]:
        """Return the keys of the artifacts that would serve this model, or why none can."""
        if not self.plan or not model or model.problem:
            return (), self.refusal
        try:
            self.plan.check(model)
        except Bypass as error:
            return (), ("bypassed", str(error))
        return self.plan.keys(model), None


class Targets:
    """The cache of targets. ``probes`` looks up what the index has stored about a toolchain."""

    def __init__(self, settings: LiveSettings, probes: Callable[[str], Document | None]) -> None:
        self._settings = settings
        self._probes = probes
        self._cache: dict[bytes | str, Target] = {}
        self._devices = Devices()

    def forget(self) -> None:
        """Drop all targets, because something new is known about a toolchain."""
        self._cache = {}

    def known(self, body: AskJson) -> Target | None:
        """Return the cached target if it is still valid. This never starts a worker."""
        found = self._cache.get(_cache_key(body))
        if found is None or time.monotonic() > found.expires:
            return None
        if found.runtime and toolchain.stamp(found.runtime) != found.stamp:
            return None
        if found.option_files and not unchanged(found.option_files):
            return None
        if found.plan and found.plan.prepacking != self._settings.current.build.prepacked_weights:
            return None
        if found.settings and found.settings is not self._settings.reload():
            return None
        return found

    def make(self, body: AskJson, workers: WorkerGroup | None) -> Target:
        """Make and cache a request's target.

        This may block on workers. A request that describes its own runtime needs them only for some
        accelerators, and only the first time.
        """
        workers = workers or WorkerGroup(Pool(), urgent=True)
        # If ``forget`` is called meanwhile, the outdated result goes into the discarded cache.
        cache = self._cache
        try:
            given: Ask = asks.parse(body)
        except OrtcacheError as error:
            # Callers' requests were parsed on arrival, so this one is from the index or from the
            # list of watched folders.
            target = Target(
                ask=Document(asks.short_id(body), body), plan=None, refusal=("failed", str(error))
            )
            cache[_cache_key(body)] = target
            return target
        stored_form, settings = asks.stored_form(given), self._settings.reload()
        refusal: tuple[State, str] | None = None
        plan = hint = runtime = stamp = probe = None
        lifetime = math.inf
        files: tuple[Seen, ...] = ()
        try:
            if given.recipe and self._settings.problem:
                raise OrtcacheError(self._settings.problem)
            ask = asks.completed(given, settings)
            files = _option_files(ask)
            ask = _with_digests(ask)
            (runtime, stamp), probe = self._runtime(ask, workers)
            ask = self._devices.completed(ask, runtime, workers)
            quantize = bool(ask.recipe and settings.recipe(ask.recipe).quantize)
            gpus = partial(self._devices.gpus, ask, workers)
            plan = make_plan(
                ask,
                runtime,
                quantize,
                gpus=gpus,
                probes=self._probes,
                prepacking=settings.build.prepacked_weights,
            )
            if plan.description.accelerated:
                lifetime = ACCELERATED_SECONDS
        except Bypass as error:
            refusal = ("bypassed", str(error))
        except OrtcacheError as error:
            if getattr(error, "kind", None) in _TRANSIENT_ERRORS:
                raise
            refusal, hint, lifetime = ("failed", str(error)), error.hint, REFUSAL_SECONDS
        # A file that was just written can change again and keep its signature.
        if any(seen and time.time() - seen[-1] / 1e9 < COARSE_TICK_SECONDS for _, seen in files):
            lifetime = COARSE_TICK_SECONDS
        if len(cache) >= MAX_TARGETS:
            cache.clear()
        cache[_cache_key(body)] = target = Target(
            ask=Document(asks.short_id(stored_form), stored_form),
            plan=plan,
            refusal=refusal,
            hint=hint,
            runtime=runtime,
            stamp=stamp,
            option_files=files,
            settings=settings if given.recipe else None,
            expires=time.monotonic() + lifetime,
            probe=probe,
        )
        return target

    def _runtime(self, ask: Ask, workers: WorkerGroup) -> tuple[Probed, Document | None]:
        """Return the request's onnxruntime, and a new probe to store if one was needed."""
        if ask.runtime:
            return (ask.runtime, toolchain.stamp(ask.runtime)), None
        name = asks.short_id([ask.library or ask.python, ask.env, ask.site])
        if (probe := self._probes(name)) and (known := _parse_probe(probe.body)):
            runtime, stamp = known
            if stamp and stamp == toolchain.stamp(runtime):
                return known, None
        try:
            found = workers.probe(asks.interpreter(ask))
        except WorkerError as error:
            if error.kind in _TRANSIENT_ERRORS:
                raise
            program = str(ask.library or ask.python)
            cause = str(error)
            if program not in cause:
                cause = f"{program} has no working onnxruntime: {cause}"
            raise OrtcacheError(cause, "name the app's own interpreter with --python") from error
        probed: Probed = msgspec.convert((found["runtime"], found["stamp"]), Probed)
        return probed, Document(name, {"python": ask.library or ask.python, **found})


def _option_files(ask: Ask) -> tuple[Seen, ...]:
    return tuple((path, signature(path)) for path in option_files(msgspec.to_builtins(ask)))


def _with_digests(ask: Ask) -> Ask:
    try:
        return replace(ask, digests=option_digests.of_ask(msgspec.to_builtins(ask)))
    except OSError as error:
        raise Bypass(
            f"{error.filename}, which an option names, cannot be read: {error.strerror}"
        ) from error


def _cache_key(body: AskJson) -> bytes | str:
    try:
        return msgspec.json.encode(body)  # This takes a tenth of the time of repr.
    except (UnicodeEncodeError, RecursionError):
        return repr(body)


def _parse_probe(body: AskJson) -> Probed | None:
    try:
        probed: Probed = msgspec.convert((body["runtime"], body["stamp"]), Probed)
    except (KeyError, msgspec.ValidationError):
        return None
    return probed
