"""What apps report after a load, usually as a notification.

The C client sends ``missed`` as a request, and takes the final state and reason from the reply.
An app that has no connection appends its reports to the journal, which is replayed here.
"""

import contextlib
import os
import threading
from dataclasses import dataclass, field
from typing import ClassVar

from ortcache._common import protocol
from ortcache._common.messages import MissedReply, MissKind
from ortcache._common.protocol import OrtcacheError
from ortcache._common.signature import SIZE
from ortcache.compiler.ask import parse
from ortcache.compiler.targets import AskJson, Targets
from ortcache.daemon import same_files
from ortcache.daemon.crashes import CrashMonitor
from ortcache.daemon.engine import Engine
from ortcache.daemon.lending import Lending
from ortcache.daemon.messages import Loaded, Missed, Params, checked_path
from ortcache.daemon.methods.loans import LoanReviews
from ortcache.daemon.server import Caller, is_text
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.store import journal
from ortcache.store.paths import StorePaths
from ortcache.store.records import LoanKey

# A reported saving beyond this is a client's mistake, and would spoil the total for good.
MAX_SAVED_SECONDS = 1e6
_BUILT_ALREADY = "it has an artifact by now, which the next session gets"
_DELETED = "the app deleted the model before it could be built"
_PATH_REFUSED = "no artifact is built for a file at this path"


@dataclass(kw_only=True)
class Notifications:
    NAMES: ClassVar[tuple[str, ...]] = ("loaded", "missed")

    state: State
    engine: Engine
    lending: Lending
    loan_reviews: LoanReviews
    crashes: CrashMonitor
    timers: Timers
    targets: Targets
    store: StorePaths
    _replaying: threading.Lock = field(default_factory=threading.Lock)

    def loaded(self, params: Params, caller: Caller | None) -> None:
        given: Loaded = parse(params, Loaded)
        error = protocol.one_line(given.error) if given.error else None
        if LoanKey.parse(given.key):
            self.lending.confirm(given.key, borrower=caller.pid if caller else None, error=error)
            return
        # Earlier clients time a hit by the clock, which shows a loss whenever the machine is busy.
        use = self.state.view.index.uses.get(given.key)
        saved = max(given.saved, 0) if use and use.saving else given.saved
        if abs(saved) < MAX_SAVED_SECONDS:
            self.state.count("seconds_saved", saved)
        if given.alone:
            self.state.count_lookup("crashed" if given.error else None)
            self.state.loaded_from_record(given.path, given.key)
        if error is not None:
            self.timers.add_all(self.state.load_failed(given.key, error))

    def missed(self, params: Params, caller: Caller | None) -> MissedReply | None:
        """Count the miss. If it came with the app's configuration, judge it and say the outcome."""
        given: Missed = parse(params, Missed)
        path, reply = given.path and checked_path(given.path), None
        kind: MissKind = "bypassed"
        if path and given.ask and parse(given.ask).runtime:
            kind, reply = self._judge_load(path, given.ask, given)
        elif path and given.seconds is not None:
            self.state.model_skipped(
                path, protocol.too_quick(given.seconds, self.engine.min_saving), is_too_quick=True
            )
            kind = protocol.SMALL
        elif path and given.reason:
            self.state.model_skipped(path, protocol.one_line(given.reason))
        self.state.count_lookup(kind)
        return reply

    def catch_up(self, caller: Caller) -> None:
        """Take in all that apps have done so far, before a command reads or removes anything."""
        self.crashes.review()
        self.loan_reviews.wait(caller)
        if self.store.journal.exists() or self._replaying.locked():
            caller.with_heartbeat(self.replay_journal)

    def replay_journal(self) -> None:
        if not self._replaying.acquire(timeout=protocol.HEARTBEAT_SECONDS):
            return  # another replay is on a hung mount
        try:
            for name, params in journal.read(self.store, remove=True):
                if name in self.NAMES and is_text(params):
                    with contextlib.suppress(OrtcacheError):
                        getattr(self, name)(params, None)
        finally:
            self._replaying.release()

    def _judge_load(self, path: str, ask: AskJson, given: Missed) -> tuple[MissKind, MissedReply]:
        """Have the model built if that pays. Return the kind of miss to count, and the reply."""
        # A temporary file may be gone by now, which is no sign of another container.
        signatures = {name: seen for name, seen in given.sees.items() if os.path.exists(name)}
        if problem := same_files.check_request(path, ask, signatures, foreign_pid=None):
            return protocol.OTHER_FILES, {"state": "bypassed", "reason": problem, "quick": False}
        target = self.targets.known(ask) or self.targets.make(ask, None)
        size = seen[SIZE] if (seen := given.sees.get(path)) else 0
        kind = self.engine.source_loaded(path, target, given.seconds, size)
        if target.refusal:
            state, reason = target.refusal
            return kind, {"state": state, "reason": reason, "quick": False}
        if kind == protocol.SMALL:
            reason = protocol.too_quick(given.seconds or 0, self.engine.min_saving)
            return kind, {"state": "bypassed", "reason": reason, "quick": True}
        if kind == "bypassed" and not os.path.exists(path):
            return kind, {"state": "bypassed", "reason": _DELETED, "quick": False}
        if kind == "bypassed":
            return kind, {"state": "bypassed", "reason": _PATH_REFUSED, "quick": False}
        subscription = self.state.view.subscriptions(path).get(target.ask.id)
        if subscription and self.state.view.artifact(subscription.keys):
            return kind, {"state": "bypassed", "reason": _BUILT_ALREADY, "quick": False}
        reason = protocol.slow_to_load(self.engine.outlook())
        return kind, {"state": "building", "reason": reason, "quick": False}
