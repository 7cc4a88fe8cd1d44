"""gc: keeps the store under its cap and the disk above its floor, and deletes useless artifacts.

An artifact is spared while it is pinned or a session holds it, and for a grace period after it was
handed out, until the app can take its hold. Deleting one anyway would harm nobody: a live session
keeps its mappings, and a load that fails falls back to the source.
"""

import math
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any

from msgspec.structs import replace

from ortcache.config.reading import LiveSettings
from ortcache.daemon import policy, ranking
from ortcache.daemon.ranking import Rank
from ortcache.daemon.state import State
from ortcache.daemon.view import StateView
from ortcache.store import eviction
from ortcache.store.disk import Disk
from ortcache.store.eviction import Space
from ortcache.store.records import Artifact, Cause

# Grace periods: for a client that takes its hold at once, and for one that only got the path.
HOLDER_GRACE_SECONDS = 1.0
GRACE_SECONDS = 5.0
# gc runs at least this often, since other programs fill the disk too.
CHECK_SECONDS = 60.0
# It first retries after this long while spared artifacts keep the store over its cap.
RETRY_SECONDS = 2.0
# The index alone could fill a cap below this, so such a cap applies to the artifacts only.
MIN_WHOLE_CAP_BYTES = 10**6
# Far more than the index, the logs and the outlines of 100,000 models take.
MAX_OVERHEAD_BYTES = 5 * 10**9
# Outlines only serve `explain`. Beyond this share of the cap, they go before any artifact.
OUTLINE_SHARE = 0.05


class Collector:
    def __init__(
        self, *, state: State, disk: Disk, settings: LiveSettings, clock: Callable[[], float]
    ) -> None:
        self._state, self._view = state, state.view
        self._disk, self._settings, self._clock = disk, settings, clock
        # Held from dropping an artifact's row until its folder is deleted, and while the index is
        # compared with the disk. Otherwise that comparison would adopt the folder again, or take
        # the deletion for damage. It is taken before the state's lock, and covers no user's file.
        self.store_lock = threading.RLock()
        self._grace_until: dict[str, float] = {}
        self._next_run = -math.inf
        self._retry_seconds = RETRY_SECONDS

    def grant_grace(self, key: str, seconds: float) -> None:
        until = self._clock() + seconds
        self._grace_until[key] = max(until, self._grace_until.get(key, until))

    def end_grace(self, key: str) -> None:
        self._grace_until.pop(key, None)

    def floor(self) -> int:
        """The bytes that must stay free on the disk."""
        return self._settings.current.store.floor(self._disk.total)

    def spare(self) -> int:
        """The bytes that may still be written. Negative if the disk is below its floor."""
        return self._disk.free() - self.floor()

    def cap(self, max_size: int | None = None, stored: float = math.inf) -> int:
        """The part of the cap that is left for artifacts.

        The rest of the store is not measured if ``stored`` is too small for it to matter.
        """
        cap = self._settings.current.store.max_size if max_size is None else max_size
        if cap < MIN_WHOLE_CAP_BYTES or stored + MAX_OVERHEAD_BYTES < cap:
            return cap
        return max(0, cap - self._disk.overhead())

    def discard(self, artifacts: list[Artifact], cause: Cause) -> list[Artifact]:
        """Delete these, and return those that were still stored."""
        with self.store_lock:
            gone = self._state.discarded(artifacts, cause) if artifacts else []
            self.delete_folders(gone)
            for artifact in gone:
                self.end_grace(artifact.key)
        return gone

    def delete_folders(self, artifacts: Iterable[Artifact]) -> None:
        for artifact in artifacts:
            self._disk.remove(artifact)

    def rank_of_unstored(self, keys: tuple[str, ...], estimated_size: int) -> Rank:
        use = self._view.use_of_keys(keys)
        size = use.size or estimated_size
        return ranking.rank(use, "asked", heat=self._view.heat(use), size=size, idle_seconds=0)

    def may_return(self, path: str, keys: tuple[str, ...], *, copy_size: int = 0) -> bool:
        """Whether an evicted artifact is now more valuable than those that it would displace.

        ``copy_size`` is that of a copy of its model, which would have to be stored with it.
        """
        size = self._view.use_of_keys(keys).size
        if not size or path in self._view.memory.pins:
            return True
        store, limit = self._snapshot(), self.cap() - size - copy_size
        victims, _ = eviction.choose(store.order(), (), limit, store.may_go_soon)
        if store.space.bytes - store.freed(victims) > limit:
            return False
        rank = self.rank_of_unstored(keys, size)
        return all(ranking.may_displace(rank, store.rank(victim)) for victim in victims)

    def tick(self) -> None:
        if self._clock() >= self._next_run:
            self.collect()

    def collect(
        self,
        *,
        max_size: int | None = None,
        older_than: float | None = None,
        dry_run: bool = False,
        is_command: bool = False,
        deleted: Collection[str] = (),
        extra_free: int = 0,
        may_take: Callable[[Rank], bool] = lambda _: True,
    ) -> dict[str, Any]:
        """Run gc once, and return the reply of `ortcache gc`, which waits for nothing to expire.

        A dry run passes the models that are ``deleted``, which a real run forgets first.
        ``extra_free`` is how much more than its floor the disk should have free, and ``may_take``
        says which artifacts may be evicted to achieve that.
        """
        store, now = self._snapshot(deleted), self._view.now()
        total = store.space.bytes
        cap = self.cap(max_size, stored=total)
        if total > cap and not dry_run:
            cap = self._trim_outlines(max_size, cap)
        expiries = store.expiries()
        useless = {key for key, at in expiries.items() if is_command or at <= now}
        useless |= self._view.obsolete_loans()
        doomed = set(useless)
        if older_than is not None:
            doomed |= {one.key for one in store.artifacts if one.used < now - older_than}
        victims, spared = store.choose(
            doomed,
            cap=cap,
            shortfall=extra_free - self.spare(),
            can_wait=max_size is None and not is_command,
            may_take=may_take,
        )
        if victims and not dry_run:
            self._state.sized_for_eviction({a.key: round(store.space.share(a)) for a in victims})
            victims = self.discard(victims, policy.EVICTED)
            self._state.count("evictions", sum(one.key not in useless for one in victims))
        freed = store.freed(victims)

        is_over_cap = bool(spared) and total - freed > self.cap()
        if is_over_cap and not victims:
            self._retry_seconds = min(self._retry_seconds * 1.5, CHECK_SECONDS)
        else:
            self._retry_seconds = RETRY_SECONDS
        pause = self._retry_seconds if is_over_cap else CHECK_SECONDS
        pause = min([pause, *(at - now for at in expiries.values() if at > now)])
        self._next_run = self._clock() + pause
        reply = removal_reply(victims, freed=freed, before=total)
        return reply | {"spared": len(spared), "dry_run": dry_run}

    def _trim_outlines(self, max_size: int | None, cap: int) -> int:
        """Return what is then left of the cap for artifacts."""
        whole = self._settings.current.store.max_size if max_size is None else max_size
        if whole - cap <= whole * OUTLINE_SHARE:
            return cap
        self._disk.drop_outlines(int(whole * OUTLINE_SHARE))
        return self.cap(max_size)

    def _snapshot(self, deleted: Collection[str] = ()) -> "_Snapshot":
        now = self._clock()
        in_grace = {key for key, until in list(self._grace_until.items()) if until > now}
        return _Snapshot(self._view, self._disk, in_grace, deleted)


def removal_reply(gone: Iterable[Artifact], *, freed: int, before: int) -> dict[str, Any]:
    removed = [{"key": a.key, "label": a.label, "bytes": a.size} for a in gone]
    return {"removed": removed, "freed_bytes": freed, "bytes": before - freed}


class _Snapshot:
    """The artifacts at one moment. Who needs them is computed only if that matters."""

    def __init__(
        self, view: StateView, disk: Disk, in_grace: set[str], deleted: Collection[str]
    ) -> None:
        self._deleted = deleted
        self._view, self._disk, self._in_grace = view, disk, in_grace
        self.artifacts = list(view.artifacts)
        self.space = Space(self.artifacts)
        self._pinned = view.pinned_keys()
        self._interests: dict[str, ranking.Interest] | None = None

    def choose(
        self,
        doomed: Collection[str],
        *,
        cap: int,
        shortfall: int,
        can_wait: bool,
        may_take: Callable[[Rank], bool],
    ) -> tuple[list[Artifact], list[Artifact]]:
        """Return the artifacts to evict, and those that were due but are spared.

        With ``can_wait``, gc stays over the cap until a cheap artifact is released, and does not
        evict a better one in its place.
        """
        if self.space.bytes <= cap and shortfall <= 0 and not doomed:
            return [], []
        order = self.order()
        may_go = self.may_go_soon if can_wait else self._may_go_now
        victims, spared = eviction.choose(order, doomed, cap, may_go)
        if can_wait and spared:
            spared += self._substitutes(spared, victims, cap)
        spared += [one for one in victims if self._is_in_grace(one) and one not in spared]
        victims = [one for one in victims if one not in spared]
        if self.freed(victims) < shortfall:
            limit = min(cap, self.space.bytes - shortfall)
            more, _ = eviction.choose(
                order, doomed, limit, lambda one: may_take(self.rank(one)) and self._may_go_now(one)
            )
            # Emptying the store is pointless if the disk would still be below its floor.
            if self.freed(more) >= shortfall:
                victims = more
        return victims, spared

    def rank(self, artifact: Artifact) -> Rank:
        use = self._view.use(artifact)
        rank = ranking.rank(
            use,
            self._interest(artifact),
            heat=self._view.heat(use),
            size=self.space.share(artifact),
            idle_seconds=self._view.now() - artifact.used,
        )
        if self._is_in_grace(artifact):
            # That a caller needs it right now outweighs the noise in the timings.
            return Rank(rank.tier, rank.value * ranking.MARGIN)
        return rank

    def order(self) -> list[Artifact]:
        return sorted(self.artifacts, key=lambda artifact: (self.rank(artifact), artifact.used))

    def expiries(self) -> dict[str, float]:
        keys = {key for path in self._deleted for key in self._view.needed_keys(path)}
        times = []
        for one in self.artifacts:
            use = self._view.use(one)
            if not use.orphaned and (use.key in keys or use.path in self._deleted):
                use = replace(use, orphaned=self._view.now())
            times.append((one, ranking.expiry(use)))
        return {one.key: at for one, at in times if at is not None and not self._interest(one)}

    def freed(self, victims: list[Artifact]) -> int:
        if not (gone := {artifact.key for artifact in victims}):
            return 0
        return self.space.bytes - Space(a for a in self.artifacts if a.key not in gone).bytes

    def may_go_soon(self, artifact: Artifact) -> bool:
        """True if at most a grace period protects it."""
        loan = self._view.memory.open_loans.get(artifact.folder)
        if artifact.needed_as in self._pinned or (
            loan and (loan.borrower or loan.is_being_created)
        ):
            return False
        return not self._disk.is_held(artifact)

    def _may_go_now(self, artifact: Artifact) -> bool:
        return not self._is_in_grace(artifact) and self.may_go_soon(artifact)

    def _is_in_grace(self, artifact: Artifact) -> bool:
        return artifact.key in self._in_grace and self._interest(artifact) in ("asked", "watched")

    def _interest(self, artifact: Artifact) -> ranking.Interest:
        if self._interests is None:
            self._interests = self._view.interests(self._deleted)
        return self._interests.get(artifact.needed_as)

    def _substitutes(
        self, held: list[Artifact], victims: list[Artifact], cap: int
    ) -> list[Artifact]:
        """The victims that were chosen only because a far less valuable artifact is in use."""
        fair, _ = eviction.choose(self.order(), (), cap, lambda a: a.needed_as not in self._pinned)
        saving = max((self._view.use(one).saving for one in held if one in fair), default=math.inf)
        return [
            one
            for one in victims
            if one not in fair
            and ranking.saves_far_more(self._view.use(one), than=saving)
            and self._interest(one)
        ]
