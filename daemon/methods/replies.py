"""Turns the answer to a lookup into the reply that ``docs/reference/protocol.md`` describes."""

from dataclasses import dataclass
from functools import partial

from ortcache._common import protocol
from ortcache._common.messages import Confirmation, LookupReply
from ortcache.compiler import portable
from ortcache.compiler.ask import short_id
from ortcache.compiler.plan import Plan
from ortcache.config.reading import LiveSettings
from ortcache.daemon import benefit, report
from ortcache.daemon.answers import Hit, Miss
from ortcache.daemon.engine import Lookup
from ortcache.daemon.lending import Lending
from ortcache.daemon.messages import Command, OfModel
from ortcache.daemon.methods.loans import LoanReviews
from ortcache.daemon.server import Caller
from ortcache.daemon.tracker import Tracker
from ortcache.daemon.view import StateView
from ortcache.store import artifacts, timing_caches
from ortcache.store.disk import Disk
from ortcache.store.records import GROWS_AT_RUN_TIME, TRIED, UNTRIED, graph_file, is_graph_file

_LENT = "; its provider was lent a cache folder for this content"
_NO_MODEL = "saves no model for this one, only a cache folder, which a bundle cannot hold"


@dataclass(kw_only=True)
class Replies:
    view: StateView
    tracker: Tracker
    lending: Lending
    loan_reviews: LoanReviews
    disk: Disk
    settings: LiveSettings

    def __post_init__(self) -> None:
        self._store = self.disk.paths
        self._holds, self._marks = str(self._store.holds), str(self._store.marks)

    def reply(
        self, lookup: Lookup, found: Hit | Miss, given: OfModel, caller: Caller
    ) -> LookupReply:
        reply = (
            self._hit(lookup, found, given) if isinstance(found, Hit) else self._miss(lookup, found)
        )
        plan = lookup.target.plan if lookup.target else None
        if plan and plan.ask.recipe:
            reply["source_options"] = plan.source_options(own_cache=True)
        if plan and plan.description.accelerated and given.borrows:
            self._add_for_accelerator(reply, lookup, plan, found, caller)
        return reply

    def for_export(
        self, lookup: Lookup, found: Hit | Miss, given: OfModel, caller: Caller
    ) -> LookupReply:
        reply = self.reply(lookup, found, given, caller)
        if isinstance(found, Miss):
            return reply
        plan, model, artifact, _ = found
        if (kind := plan.kind_of(artifact.key, model)).loads_source:
            return protocol.miss(f"{plan.main_provider.name} {_NO_MODEL}")
        entry = portable.conditions(plan, kind, model, self.settings.current)
        data = (n for n in artifact.files if not (is_graph_file(n) or n in (TRIED, UNTRIED)))
        return reply | {
            "entry": entry | {"added_metadata": reply.get("added_metadata")},
            "source": model.files,
            "places": self.disk.places(artifact, data),
        }

    def _miss(self, lookup: Lookup, miss: Miss) -> LookupReply:
        reply = protocol.miss(miss.reason, miss.state)
        reply |= {"hint": miss.hint, "miss": lookup.missed or miss.kind}
        if miss is benefit.UNMEASURED:
            settings = self.settings.current
            reply["min_saving"] = float(settings.build.min_saving)
            reply["outlook"] = protocol.outlook(has_shared_cache=bool(settings.remote.url))
        if miss.has_faster_options and lookup.target and lookup.target.plan:
            reply["faster_options"] = lookup.target.plan.faster_options()
        return reply

    def _hit(self, lookup: Lookup, hit: Hit, given: OfModel) -> LookupReply:
        plan, model, artifact, files = hit
        folder, kind = self.disk.folder(artifact), plan.kind_of(artifact.key, model)
        load_options = plan.load_options(kind, folder)
        reply: LookupReply = {
            "state": "hit",
            "artifact": self._store.place(artifact.folder, graph_file(model.metadata)),
            "load_options": load_options,
            "reason": None,
            "key": artifact.key,
            "folder": folder,
            # A caller that had to wait for the build has saved nothing.
            "plain_seconds": 0 if lookup.missed else self.view.use(artifact).plain,
            "confirm": None,
            "miss": lookup.missed,
        }
        if lookup.missed:
            work = "download" if lookup.was_downloaded else "build"
            why = f", since at an earlier start {lookup.lost.reason}" if lookup.lost else ""
            reply["waited"] = f"the app waited for the {work}{why}"
        if kind.loads_source:
            # ORT reads the source itself, so the client checks these again after its load.
            names = artifacts.listing(self._store.artifacts / artifact.folder)
            source = short_id([artifact.folder, model.files])
            confirm: Confirmation = {"source": source, "folder": short_id(names)}
            reply |= {"artifact": model.path, "confirm": confirm}
        elif plan.description.accelerated and "compatibility" not in model.traits:
            reply["added_metadata"] = protocol.COMPATIBILITY
        if plan.description.timing_cache_is_for_runs:
            timing_caches.touch(timing_cache := self._store.timing_caches / plan.timing_cache_id)
            plan.main_provider.add_timing_cache(load_options, str(timing_cache))
        if plan.releases_memory:
            reply["release_memory"] = True
        if given.sees is not None:
            reply |= {"files": files, "holds": self._holds, "marks": self._marks}
        if isinstance(given, Command):
            reply["measured"] = report.measured(self.view, artifact)
        return reply

    def _add_for_accelerator(
        self, reply: LookupReply, lookup: Lookup, plan: Plan, found: Hit | Miss, caller: Caller
    ) -> None:
        if isinstance(found, Miss) and plan.abilities is None:
            # The build that it waited for may have found out what the provider can do.
            probe = self.view.index.probes.get(plan.abilities_id)
            plan = plan.knowing(probe.body if probe else None)
        reply["holds"] = self._holds
        if plan.competes:
            reply["in_use"] = self.disk.device_hold(lookup.path)
        model, seed = None, None
        if isinstance(found, Miss):
            model = self.tracker.current(lookup.path)
            if plan.defect:
                reply["warning"] = plan.defect
        elif _may_grow(found):
            model, seed = found.model, found.artifact
        kind = plan.folder_kind
        if not (kind and model and lookup.target and lookup.target.keys(model)[0]):
            return
        self.loan_reviews.wait(caller, self.lending.key(plan, kind, model))
        if loan := caller.with_heartbeat(partial(self.lending.lend, plan, kind, model, seed)):
            reply["loan"] = loan
            if reply["reason"]:
                reply["reason"] += _LENT


def _may_grow(hit: Hit) -> bool:
    """The provider's row has the last word, since an earlier release may have marked otherwise."""
    plan, model, artifact, _ = hit
    grows = plan.description.grows(has_free_dimensions=GROWS_AT_RUN_TIME in artifact.files)
    return grows and plan.kind_of(artifact.key, model).loads_source
