"""Removal, loans and ready records beside other work, each in one order of events, with fakes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ortcache.daemon import ready_records, report, scheduler
from ortcache.daemon.answers import Hit
from ortcache.daemon.collector import GRACE_SECONDS
from tests.support.world import COPIES, World


@pytest.fixture
def world():
    """`/a` and `/b` have the same content."""
    made = World()
    for path, weights in {"/a": "w", "/b": "w", "/c": "v"}.items():
        made.write(path, weights)
    return made


def hits(world, path):
    return isinstance(world.lookup(path, wait=False), Hit)


@pytest.mark.parametrize("need", ["requested", "watched", "pinned, with the index lost"])
def test_rm_spares_what_another_model_needs(world, need):
    world.lookup("/a")
    if need == "watched":
        world.watched.add("/b")
        world.timers.add("/b")
    else:
        world.lookup("/b")
    assert world.settle()
    if need.startswith("pinned"):
        world.maintenance.update_pins(added=["/b"])
        world.index.demands.drop("/b")
    assert world.maintenance.remove({"/a"})["removed"] == []
    assert "/a" not in world.view.known_paths()
    assert len(world.maintenance.remove({"/b"})["removed"]) == 1
    assert world.settle()
    assert (world.made_from, world.compiles) == ({}, 1)


def test_a_watched_model_that_was_removed_does_not_spare_its_twins_artifact():
    world = World(watched=["/a", "/b"])
    world.write("/a", "w"), world.write("/b", "w")
    assert world.settle()
    assert [len(world.maintenance.remove({path})["removed"]) for path in ("/a", "/b")] == [0, 1]


def test_rm_does_not_lift_the_quarantine_of_another_models_artifact(world):
    world.lookup("/a")
    world.crash_app(world.lookup("/b").artifact.key)
    world.maintenance.remove({"/a"})
    assert world.lookup("/b").kind == "crashed"


@pytest.mark.parametrize("asked_again", [False, True])
def test_a_build_that_ends_during_rm_is_dropped_unless_it_is_asked_for_again(world, asked_again):
    world.lookup("/a", wait=False)
    world.run(next(iter(world.running)))
    world.maintenance.remove({"/a"})
    if asked_again:
        world.scheduler.model_read(*world.read(None, "/a")[:2])
        world.lookup("/a", wait=False)
    assert world.settle()
    assert (len(world.made_from), len(world.index.artifacts.rows)) == (asked_again, asked_again)
    assert world.compiles == 1


def test_rm_between_the_warmers_look_and_its_subscription(world, monkeypatch):
    world.lookup("/a")
    assert world.settle()
    subscribe = world.state.subscribe

    def removed_first(*arguments, **more):
        world.maintenance.remove({"/a"})
        return subscribe(*arguments, **more)

    monkeypatch.setattr(world.state, "subscribe", removed_first)
    world.warmer.warm("/a")
    assert (world.running, world.view.known_paths()) == ({}, set())


@pytest.mark.parametrize("removal", ["rm", "gc"])
@pytest.mark.parametrize("error", [None, "disk"])
def test_verify_does_not_take_a_removal_for_damage(world, removal, error):
    world.lookup("/a")
    assert world.settle()
    world.pass_time(GRACE_SECONDS)
    verification = world.maintenance.verify()
    task = verification.advance()
    world.maintenance.remove({"/a"}) if removal == "rm" else world.collector.collect(max_size=0)
    world.run(task, error)
    assert world.settle()
    assert (verification.advance(), verification.damaged, world.compiles) == (None, set(), 1)


@pytest.mark.parametrize("removal", ["rm", "gc"])
def test_no_survey_can_see_a_folder_whose_row_was_just_dropped(world, removal, monkeypatch):
    """It would adopt the folder, and so undo the removal."""
    world.lookup("/a")
    world.pass_time(GRACE_SECONDS)
    calls = []

    def locked(name):
        method = getattr(world, name)

        def checked(*arguments):
            with ThreadPoolExecutor(1) as other_thread:
                is_free = other_thread.submit(world.collector.store_lock.acquire, False).result()
            assert not is_free
            calls.append(name)
            return method(*arguments)

        monkeypatch.setattr(world, name, checked)

    locked("remove"), locked("survey")
    world.maintenance.remove({"/a"}) if removal == "rm" else world.collector.collect(max_size=0)
    world.maintenance.reconcile()
    assert calls == ["remove", "survey"]


def test_a_restamp_that_loses_its_artifact_to_gc_is_no_failure(world):
    world.lookup("/a")
    assert world.settle()
    world.pass_time(GRACE_SECONDS)
    world.write("/a", "w", metadata="new")
    world.scheduler.model_read(*world.read(None, "/a")[:2])
    world.warmer.warm("/a")
    world.collector.collect(max_size=0)
    world.run(next(iter(world.running)), "disk")
    assert world.settle()
    assert (list(world.index.failures), report.model_state(world.view, "/a")[0]) == ([], "evicted")


def test_the_copy_of_bytes_goes_with_its_artifact_and_rm_of_a_file_spares_both(world):
    world.write(copy := COPIES + "w", "w")
    world.lookup("/a"), world.lookup(copy)
    world.maintenance.remove({"/a"})
    world.pass_time(10**6)
    world.byte_copies.sweep()
    assert hits(world, copy)
    world.collector.collect(max_size=0)
    world.byte_copies.sweep()
    assert copy not in world.files


def recorded(world):
    for _ in ("noticed", "written"):
        world.pass_time(ready_records.AUDIT_SECONDS)
        assert world.settle()
        world.records.tick()
    return sorted(world.record_files.hits)


@pytest.mark.parametrize("while_stopped", [False, True])
def test_a_lost_record_comes_back(while_stopped):
    world = World(watched=["/watched"])
    world.write("/watched", "w"), world.write("/requested", "v")
    world.lookup("/requested")
    assert recorded(world) == ["/requested", "/watched"]
    world.record_files.hits.clear()
    if while_stopped:
        world.restart()
        world.warmer.poll()
    assert recorded(world) == ["/requested", "/watched"]


def test_a_record_goes_for_the_length_of_a_quarantine(world):
    key = world.lookup("/a").artifact.key
    assert recorded(world) == ["/a"]
    world.crash_app(key)
    assert recorded(world) == []
    world.pass_time(60)
    assert recorded(world) == ["/a"]


def borrow(world, path, pid, can_hold=True):
    """Return the name of a folder that a live session has added to."""
    world.scheduler.model_read(*world.read(None, path)[:2])
    loan = world.borrow(path)
    world.processes.add(pid)
    if can_hold:
        world.held.add(loan["name"])
    world.lending.confirm(loan["key"], borrower=pid)
    world.loan_folders.sizes[loan["name"]] += 10
    return loan["name"]


def review(world, key=None):
    for task in world.lending.review(key):
        world.complete(task)


def test_a_loan_whose_hold_failed_lasts_as_long_as_its_process(world):
    first = borrow(world, "/a", pid=1, can_hold=False)
    world.pass_time(10 * GRACE_SECONDS)
    review(world)
    assert world.collector.collect(max_size=0)["removed"] == []
    assert borrow(world, "/a", pid=2) != first
    world.processes.remove(1)
    review(world)
    assert borrow(world, "/a", pid=3) == first


def test_a_review_that_hangs_delays_no_other_loan_and_is_not_started_again(world):
    hung = borrow(world, "/a", pid=1)
    (stuck,) = world.lending.review()
    del world.running[stuck]
    world.pass_time(scheduler.HUNG_SECONDS)
    other = borrow(world, "/c", pid=2)
    world.held.remove(other)
    assert stuck in world.lending.review()
    assert world.settle()
    assert borrow(world, "/c", pid=3) == other
    twin = borrow(world, "/b", pid=4)
    assert (twin != hung, world.loan_folders.sizes[twin]) == (True, 10), "it copied the hung one"


def test_clear_while_a_lent_folder_is_being_created(world, monkeypatch):
    world.scheduler.model_read(*world.read(None, "/a")[:2])
    create = world.loan_folders.create

    def cleared_first(loan, templates):
        assert world.maintenance.reconcile()["missing"] == 0
        world.maintenance.clear()
        return create(loan, templates)

    monkeypatch.setattr(world.loan_folders, "create", cleared_first)
    assert (world.borrow("/a"), world.loan_folders.sizes, world.view.loans()) == (None, {}, [])
