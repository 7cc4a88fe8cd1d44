"""The methods that list, check and remove what is stored."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from ortcache import host
from ortcache._common.protocol import OrtcacheError
from ortcache.compiler.ask import parse
from ortcache.config.reading import LiveSettings
from ortcache.daemon import report
from ortcache.daemon.collector import Collector
from ortcache.daemon.copies import Copies
from ortcache.daemon.maintenance import Maintenance
from ortcache.daemon.messages import Collect, Params, Paths, Reply, checked_path, finished
from ortcache.daemon.methods.loans import LoanReviews
from ortcache.daemon.methods.notifications import Notifications
from ortcache.daemon.scheduler import Scheduler
from ortcache.daemon.server import Caller
from ortcache.daemon.view import StateView
from ortcache.daemon.warming import Warmer
from ortcache.store import unbuilt_requests
from ortcache.store.paths import StorePaths

# gc first looks for deleted models. A hung mount delays it by no more than this.
_SEARCH_SECONDS = 2.0


@dataclass(kw_only=True)
class StorageMethods:
    NAMES: ClassVar[tuple[str, ...]] = ("ls", "gc", "verify", "rm", "clear", "pin", "unpin")

    view: StateView
    maintenance: Maintenance
    scheduler: Scheduler
    collector: Collector
    warmer: Warmer
    copies: Copies
    notifications: Notifications
    loan_reviews: LoanReviews
    settings: LiveSettings
    store: StorePaths

    def ls(self, params: Params, caller: Caller) -> Reply:
        self.notifications.catch_up(caller)
        return {"artifacts": caller.with_heartbeat(partial(report.listing, self.view))}

    def gc(self, params: Params, caller: Caller) -> Reply:
        given: Collect = parse(params, Collect)
        self.settings.checked()
        doing = "looking for deleted models"
        find = self.warmer.deleted if given.dry_run else self.warmer.forget_deleted
        search = self.scheduler.share((doing, given.dry_run), lambda _: find(), doing=doing)
        caller.wait(search.done, time.monotonic() + _SEARCH_SECONDS, lambda: doing)
        self.loan_reviews.wait(caller)
        collect = partial(
            self.collector.collect,
            max_size=given.max_size,
            older_than=given.older_than,
            dry_run=given.dry_run,
            is_command=True,
            deleted=search.result or (),
        )
        reply = caller.with_heartbeat(collect)
        if not given.dry_run:
            self.copies.sweep()
        return reply

    def verify(self, params: Params, caller: Caller) -> Reply:
        reconciled = caller.with_heartbeat(self.maintenance.reconcile)
        verification = self.maintenance.verify()
        while task := verification.advance():
            finished(task, caller)
        return {
            "checked": verification.total,
            "damaged": sorted(verification.damaged),
            **reconciled,
        }

    def rm(self, params: Params, caller: Caller) -> Reply:
        def remove() -> Reply:
            self.maintenance.require_index()
            paths = _select(params, self.view.known_paths(), "is not stored")
            reply = self.maintenance.remove(paths)
            unbuilt_requests.forget(self.store, set(map(host.real_path, paths)))
            return reply

        # A report that is still in the journal would have the model built again later.
        self.notifications.catch_up(caller)
        return caller.with_heartbeat(remove)

    def clear(self, params: Params, caller: Caller) -> Reply:
        self.notifications.catch_up(caller)
        unbuilt_requests.forget(self.store, None)
        return caller.with_heartbeat(self.maintenance.clear)

    def pin(self, params: Params, caller: Caller) -> Reply:
        """A model may be pinned before it is built."""
        given = map(checked_path, parse(params, Paths).paths)
        files = (one for one in given if one.lower().endswith(".onnx") and os.path.isfile(one))
        paths = _select(params, {*self.view.known_paths(), *files}, "is not a known model")
        caller.with_heartbeat(partial(self.maintenance.update_pins, added=paths))
        return {"paths": sorted(paths)}

    def unpin(self, params: Params, caller: Caller) -> Reply:
        paths = _select(params, self.view.memory.pins, "is not pinned")
        caller.with_heartbeat(partial(self.maintenance.update_pins, removed=paths))
        self.collector.collect()
        return {"paths": sorted(paths)}


def _select(params: Params, known: Iterable[str], complaint: str) -> set[str]:
    """The known models that the given files and folders name. Each must name at least one."""
    found = set()
    for path in map(checked_path, parse(params, Paths).paths):
        if not (matches := report.matching_paths(path, known)):
            raise OrtcacheError(f"{path} {complaint}", "`ortcache ls` lists what is stored")
        found.update(matches)
    return found
