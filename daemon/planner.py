"""The plan for each distinct request, made once and kept while its runtime stays the same."""

import math
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from ortcache.compiler import ask as asks
from ortcache.compiler import toolchain
from ortcache.compiler.ask import Ask, Runtime
from ortcache.compiler.options import Bypass
from ortcache.compiler.plan import Plan, make_plan
from ortcache.config.settings import Settings
from ortcache.daemon.flights import Flight, Flights
from ortcache.daemon.resources import Resources
from ortcache.protocol import OrtcacheError
from ortcache.store.records import Document
from ortcache.store.signature import Signature
from ortcache.workers.process import WorkerError

# A broken interpreter is tried again after this long, and not once for each model.
REFUSAL_SECONDS = 30.0
# Drivers and libraries outside onnxruntime change without a sign, so look again at times.
ACCELERATED_SECONDS = 60.0
MAX_PLANS = 512

Body = dict[str, Any]
Probed = tuple[Runtime, Signature | None]


@dataclass(frozen=True)
class Planned:
    """A request in the form to remember, with its plan or else the state and reason to answer."""

    ask: Document
    plan: Plan | None
    refusal: tuple[str, str] | None
    hint: str | None
    # What it was made from.
    settings: Settings | None
    runtime: Runtime | None
    stamp: Signature | None
    expires: float


class Planner:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._planned: dict[str, Planned] = {}
        self._flights = Flights[Planned]()
        self._probes = Flights[Probed]()

    def known(self, body: Body) -> Planned | None:
        found = self._planned.get(repr(body))
        if found is None or time.monotonic() > found.expires:
            return None
        if found.runtime and toolchain.stamp(found.runtime) != found.stamp:
            return None
        if found.settings:
            self._resources.reload_settings()
            return found if found.settings is self._resources.settings else None
        return found

    def make(self, body: Body, urgent: bool) -> Flight[Planned]:
        return self._flights.join(repr(body), lambda: self._make(body, urgent))

    def get(self, body: Body) -> Planned:
        return self.known(body) or self.make(body, urgent=False).result()

    def _make(self, body: Body, urgent: bool) -> Planned:
        given: Ask = asks.parse(body)
        lasting = asks.lasting(given)
        self._resources.reload_settings()
        settings = self._resources.settings
        plan = refusal = hint = runtime = stamp = None
        lifetime = math.inf
        try:
            if given.recipe and self._resources.settings_problem:
                raise OrtcacheError(self._resources.settings_problem)
            ask = asks.completed(given, settings)
            runtime, stamp = self._runtime(ask, urgent)
            quantize = bool(ask.recipe and settings.recipe(ask.recipe).quantize)
            plan = make_plan(ask, runtime, quantize)
            if plan.description.accelerated:
                lifetime = ACCELERATED_SECONDS
        except Bypass as error:
            refusal = ("bypassed", str(error))
        except OrtcacheError as error:
            refusal, hint, lifetime = ("failed", str(error)), error.hint, REFUSAL_SECONDS
        if len(self._planned) >= MAX_PLANS:
            self._planned.clear()
        self._planned[repr(body)] = planned = Planned(
            Document(asks.short_id(lasting), lasting),
            plan,
            refusal,
            hint,
            settings if given.recipe else None,
            runtime,
            stamp,
            time.monotonic() + lifetime,
        )
        return planned

    def _runtime(self, ask: Ask, urgent: bool) -> Probed:
        """The onnxruntime of the request's interpreter, which is asked only if that changed."""
        if ask.runtime:
            return ask.runtime, toolchain.stamp(ask.runtime)
        name = asks.short_id([ask.python, ask.env, ask.site])
        if probe := self._resources.index.probes.get(name):
            runtime, stamp = _probed(probe.body)
            if stamp and stamp == toolchain.stamp(runtime):
                return runtime, stamp
        return self._probes.join(name, lambda: self._probe(name, ask, urgent)).result()

    def _probe(self, name: str, ask: Ask, urgent: bool) -> Probed:
        assert ask.python
        try:
            found = self._resources.crew(urgent).probe(asks.interpreter(ask))
        except WorkerError as error:
            named = ask.python in str(error)
            cause = str(error) if named else f"{ask.python} has no working onnxruntime: {error}"
            raise OrtcacheError(cause, "name the app's own interpreter with --python") from error
        self._resources.index.probes.put(Document(name, {"python": ask.python, **found}))
        return _probed(found)


def _probed(body: Body) -> Probed:
    probed: Probed = msgspec.convert((body["runtime"], body["stamp"]), Probed)
    return probed
