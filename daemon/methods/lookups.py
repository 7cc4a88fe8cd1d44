"""The methods that ask for one model's artifact, for an app or for a command."""

import threading
import time
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from ortcache._common import protocol
from ortcache._common.messages import KeepReply, LookupReply
from ortcache.compiler.ask import interpreter, parse
from ortcache.compiler.sharing import WAITING, Sharing
from ortcache.compiler.targets import AskJson, Target, Targets
from ortcache.config.reading import LiveSettings, no_remote
from ortcache.daemon import benefit, policy, same_files
from ortcache.daemon.answers import Hit, Miss
from ortcache.daemon.collector import GRACE_SECONDS, HOLDER_GRACE_SECONDS, Collector
from ortcache.daemon.copies import Copies
from ortcache.daemon.crashes import CrashMonitor
from ortcache.daemon.engine import Engine, Lookup, Wait
from ortcache.daemon.messages import Command, Keep, OfModel, Params, checked_path, finished
from ortcache.daemon.methods.replies import Replies
from ortcache.daemon.ready_records import ReadyRecords
from ortcache.daemon.scheduler import Scheduler
from ortcache.daemon.server import Caller
from ortcache.daemon.state import State
from ortcache.store.index import Index
from ortcache.store.paths import copy_name
from ortcache.workers.process import Pool, WorkerGroup

# How often a command that defers looks at what its build is doing.
DEFER_SECONDS = 0.1


@dataclass(kw_only=True)
class LookupMethods:
    NAMES: ClassVar[tuple[str, ...]] = ("lookup", "peek", "keep", "build", "pull", "push", "export")

    state: State
    engine: Engine
    scheduler: Scheduler
    collector: Collector
    copies: Copies
    crashes: CrashMonitor
    records: ReadyRecords
    replies: Replies
    index: Index
    targets: Targets
    sharing: Sharing
    settings: LiveSettings
    pool: Pool
    stopping: threading.Event

    def lookup(self, params: Params, caller: Caller) -> LookupReply:
        given: OfModel = parse(params, OfModel)
        lookup = Lookup(
            path=checked_path(given.path),
            ask=given.ask,
            wait=given.wait,
            is_implicit=given.implicit,
            retry=given.retry,
            for_app=True,
            will_load=given.hold,
            will_measure=given.measures and given.wait is None,
        )
        found = self._resolve(lookup, given, caller)
        if lookup.missed or isinstance(found, Hit):
            self.state.count_lookup(lookup.missed)
        elif found is not benefit.UNMEASURED:  # that one is counted when the app reports its load
            self.state.count_lookup(found.kind)
        return self.replies.reply(lookup, found, given, caller)

    def peek(self, params: Params, caller: Caller) -> LookupReply:
        """A lookup that is not counted."""
        given: OfModel = parse(params, OfModel)
        lookup = Lookup(
            path=checked_path(given.path),
            ask=given.ask,
            wait=given.wait,
            is_implicit=given.implicit,
        )
        return self.replies.reply(lookup, self._resolve(lookup, given, caller), given, caller)

    def keep(self, params: Params, caller: Caller) -> KeepReply:
        given: Keep = parse(params, Keep)
        target = self.targets.known(given.ask) or self._make_target(given.ask, caller)
        reason = self.copies.refusal(target, size=given.size, seconds=given.seconds)
        if given.name and not reason:
            is_explicit = given.wait is not None
            reason = self.copies.readmit(
                given.name, target, size=given.size, is_explicit=is_explicit
            )
        return {"reason": reason, "deleted": [] if reason else self.copies.deleted(given.size)}

    def build(self, params: Params, caller: Caller, may_compile: bool = True) -> LookupReply:
        lookup, given = self._command(params, needs_remote=not may_compile)
        lookup.may_compile = may_compile
        return self.replies.reply(lookup, self._resolve(lookup, given, caller), given, caller)

    def pull(self, params: Params, caller: Caller) -> LookupReply:
        return self.build(params, caller, may_compile=False)

    def push(self, params: Params, caller: Caller) -> LookupReply:
        lookup, given = self._command(params, needs_remote=True)
        assert lookup.access
        lookup.access, lookup.is_push = lookup.access.uploading(), True
        if copy_name(lookup.path):
            return protocol.miss("a model that an app passed as bytes is never shared")
        found = self._resolve(lookup, given, caller)
        if isinstance(found, Miss):
            return {
                "state": found.state,
                "reason": found.reason,
                "hint": found.hint,
                "miss": found.kind,
            }
        if found.plan.description.finds_by == "path":
            reason = f"{found.plan.main_provider.name} ties its cache to the model's path"
            return {"state": "bypassed", "reason": reason, "hint": None}
        task = self.scheduler.upload(
            found.artifact,
            found.plan,
            found.model,
            access=lookup.access,
            force=given.force,
            urgent=True,
        )
        if error := finished(task, caller).error:
            # The command then builds and pushes again, which is right after a removal too.
            is_damaged = getattr(error, "kind", None) == "damaged"
            was_removed = is_damaged and not task.damaged
            reason = "its artifact was removed during the upload" if was_removed else str(error)
            return {"state": "failed", "reason": reason, "damaged": is_damaged}
        return {"state": "hit", "reason": None, "sent_bytes": task.result}

    def export(self, params: Params, caller: Caller) -> LookupReply:
        lookup, given = self._command(params, needs_remote=False)
        return self.replies.for_export(lookup, self._resolve(lookup, given, caller), given, caller)

    def _command(self, params: Params, *, needs_remote: bool) -> tuple[Lookup, Command]:
        given: Command = parse(params, Command)
        self.settings.checked()
        access = self.sharing.access(given.remote_env)
        if needs_remote and not access:
            raise no_remote()
        path = checked_path(given.path)
        lookup = Lookup(path=path, ask=given.ask, wait=given.wait, retry=given.retry, access=access)
        return lookup, given

    def _make_target(self, ask: AskJson, caller: Caller) -> Target:
        return caller.with_heartbeat(partial(self.targets.make, ask, None))

    def _resolve(self, lookup: Lookup, given: OfModel, caller: Caller) -> Hit | Miss:
        known = None if lookup.retry else self.targets.known(given.ask)
        needs_probe = not known and not parse(given.ask).runtime
        # A client that sends signatures checks the answer itself. The daemon checks for any other.
        foreign_pid = caller.pid if given.sees is None and not caller.root.is_ours() else None
        if problem := same_files.check_request(lookup.path, given.ask, given.sees, foreign_pid):
            return policy.sees_other_files(problem)
        if not needs_probe:
            lookup.target = known or self._make_target(given.ask, caller)
        plan = lookup.target.plan if lookup.target and lookup.will_load else None
        if plan and plan.is_slow and not self.engine.is_worth_hashing(lookup.path):
            # A compile is certain, so its worker can start while the model is being hashed.
            WorkerGroup(self.pool, urgent=True).start_ahead(interpreter(plan.ask))
        self.crashes.review()
        found = self._await_answer(lookup, caller, isinstance(given, Command) and given.defer)
        if isinstance(found, Hit):
            if foreign_pid is not None and (
                problem := same_files.check_process(foreign_pid, found.files)
            ):
                return policy.sees_other_files(problem)
            self._hand_out(lookup, found, given, caller)
        return found

    def _await_answer(self, lookup: Lookup, caller: Caller, defers: bool) -> Hit | Miss:
        try:
            while isinstance(found := self.engine.advance(lookup), Wait):
                event = found.task.done if found.task else self.stopping
                until = (
                    min(found.until, time.monotonic() + DEFER_SECONDS) if defers else found.until
                )
                caller.wait(event, until, found.doing)
                if defers and found.doing() == WAITING and not event.is_set():
                    self.engine.abandon(lookup)  # the build goes on waiting by itself
                    return policy.claimed_elsewhere()
        except BaseException:
            self.engine.abandon(lookup)
            raise
        return found

    def _hand_out(self, lookup: Lookup, hit: Hit, given: OfModel, caller: Caller) -> None:
        is_command = isinstance(given, Command)
        if not is_command:
            grace = HOLDER_GRACE_SECONDS if given.hold else GRACE_SECONDS
            self.collector.grant_grace(hit.artifact.key, grace)
        if (lookup.for_app or given.hold) and not lookup.missed:
            caller.afterwards.append(partial(self.engine.served, lookup, hit))
            return
        # This reply says that a build is done. The daemon may be killed right after it, as at the
        # end of a container's job, so the ready record and the rows behind it are written first.
        assert lookup.target
        self.engine.served(lookup, hit)
        has_new_record = self.records.flush_entry(lookup.path, lookup.target.ask.id)
        # The build that `run --wait` asks about may have ended just before it asked.
        may_be_new = not is_command and self.index.has_unsaved_rows(lookup.path)
        if (lookup.missed or has_new_record or may_be_new) and not self.index.problem:
            caller.with_heartbeat(self.index.flush)
