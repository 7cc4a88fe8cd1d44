"""Lends sessions a folder for their provider's own compile cache.

Each folder belongs to one cache key, so a provider can never find another model's result in it. A
session gets one if no artifact exists, or if the provider may add files to the artifact as it runs.
Providers write their files in place, so a folder has one session at a time, and a session that
finds all folders taken gets a copy. Each folder has a row among the artifacts, so that it is
counted and collected like them.

Reviewing an open loan stats the user's model, which may be on a hung mount. So each review is a
task of its own, and no lock is held during any I/O.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ortcache import host
from ortcache._common.messages import Loan
from ortcache.compiler import footprint
from ortcache.compiler.kinds import Kind
from ortcache.compiler.plan import Plan
from ortcache.daemon.collector import GRACE_SECONDS, Collector
from ortcache.daemon.scheduler import Scheduler, SharedTask
from ortcache.daemon.state import State
from ortcache.daemon.view import OpenLoan
from ortcache.store.disk import Disk
from ortcache.store.eviction import Space
from ortcache.store.loans import LoanFolders
from ortcache.store.records import Artifact, Cause, FolderName, LoanKey, Model


class _Review(NamedTuple):
    has_ended: bool
    size: int
    # Whether it has ended, and a folder that is at least as large can take its place.
    is_redundant: bool


@dataclass(kw_only=True)
class Lending:
    state: State
    scheduler: Scheduler
    collector: Collector
    disk: Disk
    folders: LoanFolders
    clock: Callable[[], float]
    open_process: Callable[[int], host.Process]

    def __post_init__(self) -> None:
        self._view = self.state.view
        self._open = self._view.memory.open_loans

    def key(self, plan: Plan, kind: Kind, model: Model) -> str:
        """The key of the folders to lend. It is release 0.2.0's if that has left any."""
        previous = plan.previous_key(kind, model)
        return previous if previous and self._view.loans(previous) else plan.key(kind, model)

    def lend(
        self, plan: Plan, kind: Kind, model: Model, seed: Artifact | None = None
    ) -> Loan | None:
        """Return the reply's ``loan``, or None if there is no room for a folder.

        A new folder starts as a copy of the largest one for this key, or else of ``seed``.
        """
        key = self.key(plan, kind, model)
        with contextlib.suppress(OSError):
            if not (loan := self._take_free(key) or self._create(key, plan, model, seed)):
                return None
            self.state.measured(loan, model, load_seconds=0)
            self.state.count_use(loan, by_app=True)
            self.folders.begin(loan, model.files, timing_cache=plan.timing_cache_id)
            folder = self.disk.folder(loan)
            options = plan.load_options(kind, folder)
            if plan.description.timing_cache_options:
                private = self.folders.copy_timing_cache(
                    loan,
                    plan.timing_cache_id,
                    pattern=plan.description.timing_cache_files,
                    others=plan.own_folders,
                )
                options = plan.main_provider.add_timing_cache(options, private)
            return {
                "key": loan.key,
                "folder": folder,
                "load_options": options,
                "files": model.files,
                "is_filled": bool(loan.size),
            }
        return None

    def confirm(self, key: str, *, borrower: int | None, error: str | None = None) -> None:
        """The borrower has started to use its folder, or reports that it does not load.

        It has normally taken a hold by now, and the loan ends with that. If locking failed, nothing
        shows when its session closes, so the loan lasts until its process ends.
        """
        if not (loan := self._view.artifacts.get(key)):
            return
        if error:
            self.collector.discard([loan], Cause("damaged", error))
            return
        if self.disk.is_held(loan):
            status = OpenLoan()
        elif borrower:
            status = OpenLoan(borrower=borrower)
        else:
            return  # its process is unknown, so only the grace period is left
        with self.state.lock:
            before = self._open.get(loan.folder)
            if before and not before.is_being_created:
                self.state.loan_changed(loan, status)
                self.collector.end_grace(key)

    def review(self, key: str | None = None) -> list[SharedTask]:
        """Start tasks that measure the open loans of this key, or all, and close the ended ones."""
        if not self._open:
            return []
        tasks = []
        with self.state.lock:
            for loan in self._view.loans(key):
                status = self._open.get(loan.folder)
                if status and not status.is_being_created:
                    task = self.scheduler.share(
                        ("loan", loan.folder),
                        partial(self._inspect, loan, status),
                        doing="checking a lent folder",
                        on_end=partial(self._reviewed, loan),
                    )
                    tasks.append(task)
        return tasks

    def _take_free(self, key: str) -> Artifact | None:
        with self.state.lock:
            free = (loan for loan in self._view.loans(key) if loan.folder not in self._open)
            if loan := max(free, key=lambda one: one.size, default=None):
                self._hand_out(loan)
            return loan

    def _hand_out(self, loan: Artifact) -> None:
        self.state.loan_changed(loan, OpenLoan(grace_until=self.clock() + GRACE_SECONDS))
        self.collector.grant_grace(loan.key, GRACE_SECONDS)

    def _create(self, key: str, plan: Plan, model: Model, seed: Artifact | None) -> Artifact | None:
        cap, spare_disk = self.collector.cap(), self.collector.spare()
        with self.state.lock:
            template = self._largest_to_copy(key) or seed
            grown_to = self._view.memory.loan_sizes.get(key, 0)
            size = max(footprint.source_bytes(model), template.size if template else 0, grown_to)
            # Only a key's first folder may make gc evict other artifacts. A copy, or a replacement
            # for an evicted folder, must fit in the unused part of the cap.
            if template or grown_to:
                cap -= Space(self._view.artifacts).bytes
            if size > min(cap, spare_disk):
                return None
            # The row comes first, so that it reserves its name and its space against other callers.
            loan = self._new_row(key, plan.label).with_loan_size(template.size if template else 0)
            self.state.published(loan)
            self.state.loan_changed(loan, OpenLoan(is_being_created=True))
        try:
            size = self.folders.create(loan, templates=[one for one in (template, seed) if one])
        except BaseException:
            self.collector.discard([loan], Cause("damaged", "its folder could not be created"))
            raise
        with self.state.lock:
            if self._view.is_stored(loan):
                self.state.published(sized := loan.with_loan_size(size), replaces=loan)
                self._hand_out(sized)
                return sized
        self.collector.delete_folders([loan])  # `rm` has removed the row meanwhile
        return None

    def _largest_to_copy(self, key: str) -> Artifact | None:
        """Copying stats the folder's model, so a folder whose review hangs is left out."""
        usable = (
            loan
            for loan in self._view.loans(key)
            if not self._open.get(loan.folder, OpenLoan()).is_being_created
            and not self.scheduler.is_hung(("loan", loan.folder))
        )
        return max(usable, key=lambda loan: loan.size, default=None)

    def _new_row(self, key: str, label: str) -> Artifact:
        names = (str(LoanKey(key, number)) for number in itertools.count())
        name = next(one for one in names if not self._view.artifacts.get(one))
        return Artifact.loan(str(FolderName.new(name)), label=label, used=self._view.now())

    def _inspect(self, loan: Artifact, status: OpenLoan, task: object) -> _Review:
        is_in_use = (
            self.clock() < status.grace_until
            or self.disk.is_held(loan)
            or (status.borrower is not None and self._is_running(status.borrower))
        )
        if is_in_use:
            self.folders.checkpoint(loan)
            return _Review(has_ended=False, size=self.folders.size(loan), is_redundant=False)
        self.folders.end(loan)
        size = self.folders.size(loan)
        artifact = self._view.artifacts.get(loan.needed_as)
        is_redundant = size <= (self.folders.size(artifact) if artifact else 0)
        return _Review(has_ended=True, size=size, is_redundant=is_redundant)

    def _is_running(self, pid: int) -> bool:
        with contextlib.closing(self.open_process(pid)) as process:
            return not process.has_ended()

    def _reviewed(self, loan: Artifact, task: SharedTask) -> None:
        if not (review := task.result):
            return
        self.state.loan_measured(loan, review.size)
        if review.has_ended:
            free = (one for one in self._view.loans(loan.needed_as) if one.folder not in self._open)
            if review.is_redundant or any(review.size <= other.size for other in free):
                self.collector.discard([loan], Cause("evicted", "nothing was added to it"))
            else:
                self.state.loan_changed(loan, None)
        if review.size > loan.size:
            with contextlib.suppress(OSError):
                self.collector.collect()
