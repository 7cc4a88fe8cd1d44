"""The daemon's core with a fake clock and fake workers, and no socket.

The state machine takes it through random sequences of everything that apps, commands, workers and
users can do. The tests after it each repeat one particular sequence.
"""

import contextlib
import itertools
import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ortcache.daemon import failures, policy, ready_records, report
from ortcache.daemon.answers import Hit, Miss
from ortcache.daemon.builds import Build, BuildQueue, Priority
from ortcache.daemon.collector import GRACE_SECONDS
from ortcache.daemon.engine import Lookup, Wait
from ortcache.store.records import Model
from ortcache.workers.process import WorkerError
from tests.support.world import ARTIFACT_BYTES, COPIES, World

COPY = COPIES + "d"
ALL_PATHS = ["/watched/a", "/watched/b", "/loose/c", COPY]
PATHS = st.sampled_from(ALL_PATHS)
ASKS = st.sampled_from([{}, {"runtime": "1.30.0"}, {"dimensions": {"batch": 1}}])
TROUBLES = sorted(kind for kind, one in failures.RULES.items() if one.scope != "artifact")
INDEX = st.integers(0, 7)


class Daemon(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World(watched=["/watched/a", "/watched/b"])
        self.world.verdicts = {"w3": "no gain", "w4": "slower"}
        # Each lookup that waits, with what it waits for and all that its file has held since.
        self.waiting = {}
        # By process id, the folder that each live session has borrowed.
        self.borrowers = {}
        self.pids = itertools.count(100)
        # The `verify` that is under way, with the task that it waits for.
        self.verification = None
        # The keys of the artifacts that were really damaged.
        self.damaged = set()
        # The unwatched models that were removed, and that nobody has asked for since.
        self.removed = set()
        for number, path in enumerate(ALL_PATHS):
            self.world.write(path, f"w{number % 2}")

    @rule(
        path=PATHS,
        weights=st.sampled_from("01234"),
        metadata=st.sampled_from("mn"),
        told=st.booleans(),
    )
    def write(self, path, weights, metadata, told):
        self.world.write(path, f"w{weights}", metadata)
        for lookup, _, held in self.waiting.values():
            if lookup.path == path:
                held.append(self.world.files[path][1])
        if told:
            self.world.tracker.notice_change(path)

    @rule(path=PATHS)
    def delete(self, path):
        self.world.files.pop(path, None)

    @rule(path=PATHS)
    def open_or_close_for_writing(self, path):
        self.world.writers ^= {path}

    @rule(path=PATHS, ask=ASKS, wait=st.sampled_from([False, True, None, 3.0]))
    def look_up(self, path, ask, wait):
        held = [self.world.files.get(path, (None, None))[1]]
        self.advance(
            Lookup(path=path, ask=ask, wait=wait, for_app=True, will_measure=wait is None), held
        )

    @rule(path=PATHS, seconds=st.sampled_from([0.001, 1, None]))
    def an_app_has_loaded_the_source(self, path, seconds):
        self.removed.discard(path)
        self.world.engine.source_loaded(path, self.world.make({"runtime": "1.30.0"}, None), seconds)

    @rule(free=st.sampled_from([0, 10**12]))
    def memory_is(self, free):
        self.world.memory = free
        self.world.scheduler.dispatch()

    def advance(self, lookup, held):
        self.waiting.pop(id(lookup), None)
        self.removed.discard(lookup.path)
        found = self.world.engine.advance(lookup)
        if isinstance(found, Wait):
            self.waiting[id(lookup)] = (lookup, found, held)
        elif isinstance(found, Hit):
            plan, weights = self.world.made_from[found.artifact.folder]
            assert plan == lookup.target.plan.id
            assert (weights, found.model.metadata) in held, "something stale was served"
            assert lookup.wait is not None or weights != "w4", "something slower was served"
            assert found.artifact.serves(found.model.metadata)
            assert all(self.world.signature(name) == seen for name, seen in found.files[1:])
            self.world.engine.served(lookup, found)

    @rule()
    def wake_the_waiters(self):
        for lookup, wait, held in list(self.waiting.values()):
            if (wait.task and wait.task.done.is_set()) or self.world.ticks >= wait.until:
                self.advance(lookup, held)

    @precondition(lambda self: self.waiting)
    @rule(which=INDEX)
    def a_caller_leaves(self, which):
        name = list(self.waiting)[which % len(self.waiting)]
        lookup = self.waiting.pop(name)[0]
        self.removed.discard(lookup.path)
        self.world.engine.abandon(lookup)

    @precondition(lambda self: self.world.running)
    @rule(which=INDEX, trouble=st.sampled_from([None] * 24 + TROUBLES), at_once=st.booleans())
    def work_ends(self, which, trouble, at_once):
        task = list(self.world.running)[which % len(self.world.running)]
        self.world.run(task, trouble if isinstance(task, Build) else trouble and "memory")
        if at_once:
            self.world.deliver()
            self.wake_the_waiters()

    @precondition(lambda self: self.world.finished)
    @rule()
    def the_engine_learns_of_it(self):
        self.world.deliver()

    @rule(steps=st.integers(1, 12))
    def things_take_their_course(self, steps):
        for _ in range(steps):
            self.world.settle(limit=1)
            self.wake_the_waiters()

    @rule()
    def poll(self):
        self.world.warmer.poll()

    @rule(size=st.sampled_from([None, 0, ARTIFACT_BYTES]))
    def gc(self, size):
        stored, pinned = list(self.world.view.artifacts), self.world.view.pinned_keys()
        self.world.collector.collect(max_size=size)
        for artifact in stored:
            if artifact.needed_as in pinned or artifact.folder in self.borrowers.values():
                assert self.world.view.is_stored(artifact), "gc took what is pinned or in use"

    @rule(path=PATHS, is_pinned=st.booleans())
    def pin_or_unpin(self, path, is_pinned):
        self.world.maintenance.update_pins(**{"added" if is_pinned else "removed": [path]})

    @rule(path=PATHS)
    def rm(self, path):
        world = self.world
        others = [other for other in ALL_PATHS if other != path]
        needed = {
            artifact.folder: artifact
            for other in others
            for subscription in world.view.subscriptions(other).values()
            if subscription.asked and world.view.models.get(other)
            if (artifact := world.view.artifact(subscription.keys))
        }
        world.maintenance.remove({path})
        assert all(map(world.view.is_stored, needed.values())), "rm took another model's artifact"
        self.were_removed([path])

    @rule()
    def clear(self):
        self.world.maintenance.clear()
        assert not (self.world.view.artifacts.rows or self.world.copies())
        self.were_removed(ALL_PATHS)

    def were_removed(self, paths):
        assert not set(paths) & {*self.world.pins, *self.world.record_files.hits}
        self.removed |= set(paths) - self.world.watched

    @rule()
    def verify_goes_on(self):
        if not self.verification:
            self.world.maintenance.reconcile()
            self.verification = (self.world.maintenance.verify(), None)
        verification, task = self.verification
        if task is None or task.done.is_set():
            self.verification = None
            with contextlib.suppress(WorkerError):  # `verify` ends if its worker fails
                if task := verification.advance():
                    self.verification = (verification, task)
        assert verification.damaged <= self.damaged, "a removal was taken for damage"

    @rule(path=PATHS, can_hold=st.booleans(), adds=st.sampled_from([0, 10]))
    def a_session_borrows_a_folder(self, path, can_hold, adds):
        world = self.world
        if loan := world.borrow(path):
            assert loan["name"] not in self.borrowers.values(), "one folder has two sessions"
            self.borrowers[pid := next(self.pids)] = loan["name"]
            world.processes.add(pid)
            if can_hold:
                world.held.add(loan["name"])
            world.lending.confirm(loan["key"], borrower=pid)
            world.loan_folders.sizes[loan["name"]] += adds

    @precondition(lambda self: self.borrowers)
    @rule(which=INDEX)
    def a_borrower_exits(self, which):
        self.end_borrower(list(self.borrowers)[which % len(self.borrowers)])

    def end_borrower(self, pid):
        self.world.processes.remove(pid)
        self.world.held.discard(self.borrowers.pop(pid))

    @rule()
    def upkeep(self):
        world = self.world
        world.lending.review()
        world.byte_copies.tick()
        world.maintenance.tick()
        world.records.tick()
        for entries in world.record_files.hits.values():
            for hit in entries.values():
                if world.view.is_stored(hit.artifact):
                    assert world.made_from[hit.artifact.folder] == (hit.plan.id, hit.model.weights)
                    is_subscribed = hit.model.path in world.view.subscribers({hit.artifact.key})
                    is_suspect = hit.artifact.key in world.view.memory.suspect_keys
                    assert hit.model.weights != "w4", "a record serves a slower artifact"
                    assert not (is_subscribed and is_suspect), "a record serves a bad artifact"

    @rule(path=PATHS)
    def a_ready_record_is_lost(self, path):
        self.world.record_files.delete(path)

    @precondition(lambda self: self.world.index.artifacts.rows)
    @rule(which=INDEX, how=st.sampled_from(["damaged", "unloadable", "fatal"]))
    def an_artifact_is(self, which, how):
        stored = list(self.world.index.artifacts)
        artifact = stored[which % len(stored)]
        if how == "damaged":
            self.damaged.add(artifact.key)
            self.world.files.pop(f"{self.world.folder(artifact)}/weights.bin", None)
        elif how == "unloadable":
            self.world.timers.add_all(self.world.state.load_failed(artifact.key, "it is so"))
        else:
            self.world.crash_app(artifact.key)

    @rule(seconds=st.sampled_from([0.1, 3, 100, 10**5]))
    def time_passes(self, seconds):
        self.world.pass_time(seconds)

    @rule(seconds=st.sampled_from([-(10**8), -100, 10**6]))
    def the_clock_jumps(self, seconds):
        self.world.wall += seconds

    @rule(orderly=st.booleans(), lost=st.sampled_from([None, "models", "demands", "failures"]))
    def restart(self, orderly, lost):
        if orderly:
            self.world.scheduler.stop()
            self.answer_everyone()
        self.waiting.clear()
        self.verification = None
        # The next daemon knows a borrower only by its hold.
        for pid in [pid for pid, name in self.borrowers.items() if name not in self.world.held]:
            self.end_borrower(pid)
        if lost:
            getattr(self.world.index, lost).rows.clear()
        self.world.restart()

    @invariant()
    def no_key_is_built_twice_at_once(self):
        under_way = (*self.world.running, *self.world.finished)
        keys = [task.key for task in under_way if isinstance(task, Build)]
        assert len(keys) == len(set(keys)) <= self.world.settings.current.build.jobs

    @invariant()
    def what_was_removed_stays_removed(self):
        assert not any(map(self.world.view.subscriptions, self.removed))

    @invariant()
    def no_artifact_is_left_without_a_row(self):
        rows = {artifact.folder for artifact in self.world.view.artifacts}
        assert self.world.made_from.keys() <= rows | self.world.unpublished()

    @invariant()
    def every_open_loan_has_a_row_and_a_folder(self):
        rows = {loan.folder for loan in self.world.view.loans()}
        assert (
            self.world.view.memory.open_loans.keys() <= rows == self.world.loan_folders.sizes.keys()
        )

    @invariant()
    def status_can_be_told(self):
        assert report.status(self.world.view, 1)["totals"].keys() <= set(report.STATES)

    def answer_everyone(self):
        for _ in range(100):
            assert self.world.settle(), "it does not come to rest"
            self.wake_the_waiters()
            if not self.waiting:
                return
            self.world.pass_time(1)
        raise AssertionError("a waiter is never answered")

    def teardown(self):
        world = self.world
        world.writers.clear()
        self.memory_is(10**12)
        self.answer_everyone()
        for pid in list(self.borrowers):
            self.end_borrower(pid)
        self.upkeep()
        for _ in range(3):
            world.pass_time(8 * failures.DAY)
            world.warmer.poll()
            assert world.settle(), "it does not come to rest"
        compiles = world.compiles
        for path in world.watched:
            world.timers.add(path)
        assert world.settle()
        assert not (world.scheduler.tasks or world.scheduler.builds.by_key or world.tracker.unread)
        assert world.compiles <= compiles + len(world.watched)
        # Nothing stays wrong but what ORT has refused, or what cannot fit.
        lasting = [failure.reason for failure in world.index.failures if not failure.retry_at]
        assert not world.view.memory.open_loans
        for path in ALL_PATHS:
            found = world.lookup(path)
            assert isinstance(found, Hit) or path not in world.files or found.reason in lasting
            if isinstance(found, Hit) and found.model.weights != "w4":
                self.check_that_its_record_appears(found)

    def check_that_its_record_appears(self, hit):
        world, path = self.world, hit.model.path
        world.timers.add(path)
        for _ in ("lost", "written"):
            world.pass_time(ready_records.AUDIT_SECONDS)
            assert world.settle()
            world.records.tick()
        if world.view.is_stored(hit.artifact):
            assert world.record_files.hits[path][hit.plan.id].artifact.folder == hit.artifact.folder


TestDaemon = Daemon.TestCase
TestDaemon.settings = settings(stateful_step_count=60, report_multiple_bugs=False)


@pytest.fixture
def world():
    made = World(watched=["/watched/a"])
    made.write("/watched/a", "w")
    return made


def state_of(world, path="/watched/a"):
    return report.model_state(world.view, path)


def test_eviction_between_the_warmers_look_and_its_decision(world, monkeypatch):
    assert world.settle()
    asked = world.state.subscribe

    def asked_and_then_evicted(*arguments, **more):
        return asked(*arguments, **more), world.collector.collect(max_size=0)

    monkeypatch.setattr(
        world.state, "subscribe", lambda *a, **k: asked_and_then_evicted(*a, **k)[0]
    )
    world.warmer.warm("/watched/a")
    assert (world.running, world.compiles) == ({}, 1)
    assert state_of(world) == ("evicted", policy.EVICTED.text)


def test_a_model_that_is_deleted_just_before_its_read_leaves_no_row(world):
    world.warmer.warm("/watched/a")
    del world.files["/watched/a"]
    assert world.settle()
    assert report.status(world.view, max_bytes=0)["models"] == []


def test_a_queued_waiter_takes_the_next_free_slot():
    queue = BuildQueue()

    def add(key, priority):
        build = Build(doing="", key=key, plan=None, ask_id="", cause=None)
        queue.add_source(build, Model(key, files=(), trusted=True), priority)

    def start():
        return queue.take(slots=2, may_start=lambda _: True)

    add("first", Priority.BACKGROUND), add("second", Priority.BACKGROUND)
    first = start()
    add("asked", Priority.REQUESTED), add("waited", Priority.WAITED), add("late", Priority.WAITED)
    assert (first.key, start().key, start()) == ("first", "waited", None)
    queue.remove(first)
    assert start().key == "late"


def test_a_probe_during_an_upgrade_does_not_overrule_the_app(world):
    world.write("/loose/c", "v")
    world.watched.clear()
    assert isinstance(world.lookup("/loose/c", ask={"runtime": "1.30.0"}), Hit)
    world.release = None
    assert world.settle()
    assert state_of(world, "/loose/c") == ("ready", None)
    world.release = "1.31.0"
    world.pass_time(31)
    assert world.settle()
    assert (state_of(world, "/loose/c"), world.compiles) == (("ready", None), 2)


def test_a_tree_larger_than_the_cap_does_not_churn():
    world = World(room=2, watched=[f"/watched/{n}" for n in range(5)])
    for path in world.watched:
        world.write(path, path)
    for _ in range(3):
        assert world.settle()
        world.restart()
    assert (world.compiles, len(world.index.artifacts.rows)) == (5, 2)


def test_what_was_handed_out_is_spared_for_a_moment_and_what_is_held_for_good(world):
    world.write("/loose/c", "v")
    handed_out, held = (world.lookup(path).artifact for path in ("/watched/a", "/loose/c"))
    world.collector.grant_grace(handed_out.key, GRACE_SECONDS)
    world.held.add(held.folder)
    world.pass_time(GRACE_SECONDS - 0.1)
    assert world.collector.collect(max_size=0)["spared"] == 2
    world.pass_time(0.2)
    assert [one["key"] for one in world.collector.collect(max_size=0)["removed"]] == [
        handed_out.key
    ]


@pytest.mark.parametrize(("short", "left"), [(0, 2), (1, 1), (200, 0), (201, 2)])
def test_gc_evicts_only_to_cure_a_shortage(world, short, left):
    world.write("/loose/c", "v")
    world.lookup("/watched/a"), world.lookup("/loose/c")
    world.pass_time(10)
    world.free_bytes = world.collector.floor() - short
    world.collector.collect()
    assert len(world.index.artifacts.rows) == left


def test_a_caller_that_will_not_wait_waits_two_seconds_for_a_read(world):
    world.lookup("/watched/a")
    world.write("/watched/a", "v")
    lookup = Lookup(path="/watched/a", ask={}, wait=False)
    assert world.engine.advance(lookup).until == world.ticks + 2
    world.pass_time(2)
    assert world.engine.advance(lookup).kind == "reading"
    assert world.settle()
    assert state_of(world) == ("ready", None)


def test_an_app_waits_for_a_compile_by_default_and_in_no_queue(world):
    lookups = []
    for number in range(3):
        world.write(path := f"/loose/{number}", path)
        world.scheduler.model_read(*world.read(None, path)[:2])
        world.make({"providers": ["QNNExecutionProvider"]}, None)
        lookups.append(Lookup(path=path, ask={"providers": ["QNNExecutionProvider"]}, wait=None))
        world.engine.advance(lookups[-1])
    world.pass_time(5)
    assert [wait.until for wait in map(world.engine.advance, lookups)] == [math.inf] * 3
    assert len(world.scheduler.builds.running) == 3, "each app would compile its model anyway"


def test_reads_that_hang_hold_up_no_lookup_and_do_not_pile_up():
    world = World(watched=[f"/hung/{n}" for n in range(30)])
    for path in (*world.watched, "/loose/c"):
        world.write(path, path)
    world.lookup("/loose/c")
    for _ in range(100):
        world.pass_time(1)
        if path := world.warmer.next_due():
            world.warmer.warm(path)
    assert len(world.running) <= 8
    world.running.clear()
    world.write("/loose/c", "new")
    assert isinstance(world.lookup("/loose/c"), Hit)


@contextlib.contextmanager
def failing(world, kind, when=lambda model: True):
    """Yields the times at which a build was tried."""
    build, tried = world.build, []

    def fail(task, plan, model, *rest):
        if not when(model):
            return build(task, plan, model, *rest)
        tried.append(world.ticks)
        raise WorkerError(f"it is {kind}", kind)

    world.build = fail
    yield tried
    world.build = build


@pytest.mark.parametrize("kind", sorted(set(TROUBLES) - {"refused", "bypassed", "oversize"}))
def test_all_but_a_refusal_is_tried_again_unasked_and_ever_more_rarely(world, kind):
    with failing(world, kind) as tried:
        while len(tried) < 8:
            assert world.settle()
            world.pass_time(world.timers.next_time() - world.ticks)
    pauses = [later - earlier for earlier, later in itertools.pairwise(tried)]
    assert pauses == pytest.approx(sorted(pauses), abs=0.5)
    assert pauses[-1] >= 10 * failures.MINUTE
    assert world.settle()
    assert state_of(world) == ("ready", None)


def test_a_refusal_lasts_until_the_content_changes_or_somebody_insists(world):
    with failing(world, "refused") as tried:
        for _ in range(3):
            assert world.lookup("/watched/a") == Miss("failed", "it is refused", "failed")
            world.write("/watched/a", "w")
            world.pass_time(8 * failures.DAY)
            world.restart()
    assert (len(tried), state_of(world)) == (1, ("failed", "it is refused"))
    assert isinstance(world.lookup("/watched/a", retry=True), Hit)


@pytest.mark.parametrize(
    ("kind", "spared"),
    [
        ("refused", "other metadata"),
        ("file", "a copy"),
        ("changed", "a copy"),
        ("setup", "another ask"),
    ],
)
def test_a_failure_is_held_against_its_cause_alone(world, kind, spared):
    with failing(world, kind):
        assert isinstance(world.lookup("/watched/a"), Miss)
    world.write("/loose/c", "w", "n" if spared == "other metadata" else "m")
    assert isinstance(world.lookup("/watched/a"), Miss)
    ask = {"env": {}} if spared == "another ask" else {}
    assert isinstance(world.lookup("/loose/c", ask=ask), Hit)


def test_a_pause_does_not_outlast_a_clock_that_is_set_back(world):
    with failing(world, "memory"):
        assert isinstance(world.lookup("/watched/a"), Miss)
    world.wall -= 365 * failures.DAY
    assert isinstance(world.lookup("/watched/a"), Hit)


def test_deaths_of_unknown_cause_rest_an_artifact_for_longer_and_longer(world):
    key = world.lookup("/watched/a").artifact.key
    for pause in (60, 3600, failures.DAY, failures.DAY):
        for _ in "at once":
            world.crash_app(key)
        world.pass_time(pause - 1)
        assert world.lookup("/watched/a").kind == "crashed"
        world.pass_time(1)
        assert isinstance(world.lookup("/watched/a"), Hit)
