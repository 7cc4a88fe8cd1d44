"""What is built, kept and dropped, with a fake clock and fake workers."""

from functools import partial

import pytest

from ortcache.daemon import builds, failures, policy, report
from ortcache.daemon.answers import Hit
from ortcache.daemon.engine import Lookup
from ortcache.store import eviction
from ortcache.store.records import Artifact, StoredFile
from tests.support.world import COPIES, World


def session(world, path):
    """A default one, whose plain load takes a second. Return whether it hit."""
    if path not in world.files:
        world.write(path, path)
    found = world.lookup(path, None, for_app=True, will_measure=True)
    if isinstance(found, Hit):
        world.engine.served(
            Lookup(path=path, ask={}, wait=None, for_app=True, target=world.known({})), found
        )
    elif found.kind == "unmeasured":
        world.engine.source_loaded(path, world.known({}), 1)
    assert world.settle()
    world.pass_time(3)
    world.collector.tick()
    return isinstance(found, Hit)


def stored(world):
    return sorted(weights for _, weights in world.made_from.values())


def watch(world, path, weights=None):
    world.watched.add(path)
    world.write(path, weights or path)
    world.timers.add(path)
    assert world.settle()


@pytest.mark.parametrize(("room", "models"), [(4, 5), (9, 10), (20, 24)])
def test_a_working_set_just_over_the_cap_mostly_hits_and_building_stops(room, models):
    world = World(room)
    rounds = [[session(world, f"/{n}") for n in range(models)] for _ in range(12)]
    assert world.compiles == models
    assert {sum(hits) for hits in rounds[1:]} == {room}
    assert report.status(world.view, 1)["totals"] == {"ready": room, "evicted": models - room}


def test_a_model_that_comes_into_use_gets_its_place_back():
    world = World(room=2)
    for path in ("/a", "/b", "/c") * 3:
        session(world, path)
    (out,) = {"/a", "/b", "/c"} - set(stored(world))
    assert [session(world, out) for _ in range(8)][-1]
    assert world.compiles == 4


def test_what_apps_load_outlives_what_was_only_watched_also_in_its_next_revision():
    world = World(room=3)
    session(world, "/used"), session(world, "/used")
    world.write("/used", "next")
    world.warmer.poll()
    for number in range(6):
        watch(world, f"/runs/{number}")
        world.pass_time(3)
    assert (stored(world), session(world, "/used")) == (["/runs/4", "/runs/5", "next"], True)


def test_a_long_compile_outlives_quick_ones_that_are_in_use():
    world = World(room=2)
    world.costs = {"/npu": 1800, "/a": 0.2, "/b": 0.2}
    watch(world, "/npu")
    for path in ("/a", "/b") * 20:
        session(world, path)
    assert "/npu" in stored(world)


def test_what_was_used_long_ago_makes_way():
    world = World(room=1)
    for _ in range(9):
        session(world, "/old")
    world.pass_time(20 * failures.DAY)
    watch(world, "/new")
    assert stored(world) == ["/new"]


def test_revisions_that_nothing_loaded_go_by_themselves_but_for_the_last():
    world = World(room=99)
    world.costs = {"costly": 60}
    for weights in ("costly", "loaded", "a", "b", "c"):
        watch(world, "/m", weights)
        if weights == "loaded":
            session(world, "/m")
    assert len(stored(world)) == 5
    world.pass_time(11)
    world.collector.tick()
    assert stored(world) == ["b", "c", "costly", "loaded"]
    watch(world, "/m", "b")
    assert world.compiles == 5

    del world.files["/m"]
    world.warmer.warm("/m")
    assert len(world.collector.collect(dry_run=True, is_command=True)["removed"]) == 2
    world.pass_time(301)
    world.collector.tick()
    assert (stored(world), report.status(world.view, 1)["counters"]["evictions"]) == (
        ["costly", "loaded"],
        0,
    )


def test_an_artifact_stays_when_its_folder_is_no_longer_watched():
    world = World()
    watch(world, "/m")
    world.watched.clear()
    world.warmer.warm("/m")
    assert world.collector.collect(is_command=True)["removed"] == []


def test_a_slow_model_that_is_unpacked_for_each_load_is_built_the_second_time():
    world = World()
    kinds = []
    for number in range(3):
        world.write(path := f"/tmp/{number}", "w")
        found = world.lookup(path, None, for_app=True, will_measure=True)
        kinds.append(getattr(found, "kind", "hit"))
        assert world.settle()
        del world.files[path]
        if kinds[-1] == "unmeasured":
            world.engine.source_loaded(path, world.known({}), 1, size=1)
    assert kinds == ["unmeasured", "building", "hit"]


@pytest.mark.parametrize("explicit", [False, True])
def test_a_path_that_once_held_a_slow_model_is_measured_again_when_that_shrinks(explicit):
    world = World()
    world.write("/m", "slow", size=100)
    world.engine.source_loaded("/m", world.make({}, None), 1, size=100)
    assert world.settle()
    if explicit:
        world.lookup("/m")
    world.write("/m", "tiny")
    found = world.lookup("/m", None, for_app=True, will_measure=True)
    world.timers.add("/m")
    assert world.settle()
    assert (found.kind, world.compiles) == (("building", 2) if explicit else ("unmeasured", 1))


def test_building_also_stops_when_the_disk_is_the_limit(monkeypatch):
    world = World(room=99)
    spare = world.collector.floor() + 2**20 + 350
    monkeypatch.setattr(world, "free", lambda: spare - 100 * len(world.made_from))
    rounds = [[session(world, f"/{n}") for n in range(5)] for _ in range(9)]
    assert (world.compiles <= 6, sum(rounds[-1])) == (True, 4)


def test_a_quick_model_in_use_does_not_push_out_a_dear_one():
    world = World(room=1)
    world.costs = {"/dear": 5, "/quick": 0.1}
    session(world, "/dear")
    world.write("/quick", "/quick")
    world.held.add("2")
    world.lookup("/quick")
    for _ in ("held", "let go"):
        world.pass_time(100)
        world.collector.collect()
        assert "/dear" in stored(world)
        world.held.clear()
    assert stored(world) == ["/dear"]


@pytest.mark.parametrize("loss", ["unwatched", "index"])
def test_a_pin_outlasts_its_want(loss):
    world = World()
    watch(world, "/m")
    world.maintenance.update_pins(added=["/m"])
    world.watched.clear()
    if loss == "index":
        world.index.demands.rows.clear()
    world.warmer.warm("/m")
    world.collector.collect(max_size=0)
    assert stored(world) == ["/m"]


def test_a_file_that_is_deleted_during_its_build_or_written_anew():
    world = World()
    watch(world, "/m", "old")
    del world.files["/m"]
    world.warmer.warm("/m")
    watch(world, "/m", "new")
    world.write("/brief", "brief")
    world.lookup("/brief", False)
    world.run(next(iter(world.running)))
    del world.files["/brief"]
    world.warmer.warm("/brief")
    assert world.settle()
    assert len(world.collector.collect(is_command=True)["removed"]) == 1
    assert stored(world) == ["new", "old"]


def test_the_queue_is_fair_and_drops_what_nobody_wants():
    world = World(room=999)
    for path in ("/a", "/b", "/gone"):
        world.write(path, path)
    for size in range(100):
        world.lookup("/a", False, {"dimensions": {"length": size}})
        world.pass_time(0.01)
    world.lookup("/b", False), world.lookup("/gone", False)
    del world.files["/gone"]
    world.warmer.warm("/gone")
    assert world.scheduler.builds.queued == 17
    assert world.settle(999)
    assert [weights for _, weights in world.made_from.values()].index("/b") <= 2


def test_the_queue_is_bounded_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(builds, "MAX_QUEUED", 4)
    world = World(room=99)
    for number in range(20):
        world.write(f"/{number}", f"{number}")
        world.lookup(f"/{number}", False)
        assert world.scheduler.builds.queued <= 4
    assert world.settle(999)
    assert world.compiles == 20


def test_a_build_that_nobody_waits_for_waits_for_memory():
    world = World()
    world.memory = 10**8
    watch(world, "/a"), watch(world, "/b")
    assert (world.compiles, "of memory" in world.scheduler.obstacles()["/a"]) == (0, True)
    assert isinstance(world.lookup("/b"), Hit)
    world.memory = 10**9
    world.scheduler.dispatch()
    assert world.settle()
    assert stored(world) == ["/a", "/b"]


def test_a_watched_build_takes_no_disk_from_what_apps_use(monkeypatch):
    world = World()
    session(world, "/used"), session(world, "/used")
    world.pass_time(10)
    needed = world.collector.floor() + 2**20 + 50
    monkeypatch.setattr(world, "free", lambda: needed - 100 * len(world.made_from))
    watch(world, "/watched")
    assert stored(world) == ["/used"]
    assert isinstance(world.lookup("/watched", retry=True), Hit)
    assert stored(world) == ["/watched"]


def test_an_evicted_copy_is_not_deleted_while_it_is_built_again():
    world, path = World(), f"{COPIES}1-name"
    world.write(path, "weights")
    world.collector.discard([world.lookup(path).artifact], policy.EVICTED)
    assert world.lookup(path, wait=False).state == "building"
    world.byte_copies.sweep()
    assert world.settle()
    assert isinstance(world.lookup(path, wait=False), Hit)


def test_a_background_read_is_hurried_once_a_caller_waits_for_it():
    world = World()
    world.write("/a", "a")
    read = world.scheduler.read("/a", urgent=False)
    assert isinstance(world.lookup("/a"), Hit)
    assert read.urgent


def test_an_internal_failure_is_reported_until_a_build_succeeds():
    world = World()
    world.write("/a", "a")
    world.lookup("/a")
    world.state.failed("internal", "it went wrong", "key", model=world.tracker.current("/a"))
    assert world.borrow("/a")
    assert world.view.memory.internal_failure == "it went wrong"
    world.write("/a", "b")
    world.lookup("/a")
    assert world.view.memory.internal_failure is None


@pytest.mark.parametrize(
    ("verdict", "is_kept", "explicit_hits", "default_then_hits"),
    [
        ("gains", True, True, True),
        ("no gain", False, True, True),
        ("slower", False, True, False),
        ("misplaced", False, False, False),
    ],
)
def test_what_follows_from_a_verdict(verdict, is_kept, explicit_hits, default_then_hits):
    world = World()
    world.verdicts["/a"] = verdict
    session(world, "/a")
    world.write("/copy", "/a")
    for _ in range(3):
        assert (session(world, "/a"), session(world, "/copy")) == (is_kept, is_kept)
        world.restart()
        world.warmer.poll()
    assert (world.compiles, bool(stored(world))) == (1, is_kept)
    assert isinstance(world.lookup("/a"), Hit) == explicit_hits
    assert session(world, "/a") == default_then_hits
    world.records.tick()
    assert ("/a" in world.record_files.hits) == default_then_hits


def test_a_watched_folder_keeps_what_gains_nothing_and_a_new_revision_is_measured_anew():
    world = World()
    world.verdicts = {"/a": "no gain", "/watched": "no gain"}
    watch(world, "/watched")
    session(world, "/a")
    assert stored(world) == ["/watched"]
    world.write("/a", "better")
    assert [session(world, "/a") for _ in range(2)][-1]


def test_bytes_that_gain_nothing_lose_their_copy_and_get_no_other():
    world, path = World(), f"{COPIES}1-name"
    world.verdicts[path] = "no gain"
    session(world, path)
    world.pass_time(100)
    world.byte_copies.sweep()
    assert world.settle()
    assert (world.copies(), world.byte_copies.deleted(1)) == ({}, ["1-name"])
    readmit = partial(world.byte_copies.readmit, "1-name", world.known({}), size=1)
    assert "gains nothing" in readmit(is_explicit=False)
    assert readmit(is_explicit=True) is None


@pytest.mark.parametrize(("rough_seconds", "is_measured"), [(0.5, False), (2.5, True)])
def test_an_earlier_releases_artifact_is_measured_if_in_doubt_and_stays(rough_seconds, is_measured):
    world = World()
    session(world, "/a")
    world.index.measurements.rows.clear()
    (use,) = world.index.uses
    use.load, world.verdicts["/a"] = rough_seconds, "slower"
    assert [session(world, "/a") for _ in range(2)] == [not is_measured] * 2
    assert (world.compiles, world.measured, stored(world)) == (1, 1 + is_measured, ["/a"])
    assert isinstance(world.lookup("/a"), Hit)


def test_an_earlier_releases_graph_for_a_gpu_is_served_only_once_its_placement_is_checked():
    world, cuda = World(), {"providers": ["CUDAExecutionProvider"]}
    world.write("/a", "a")
    assert isinstance(world.lookup("/a", ask=cuda), Hit)
    world.index.measurements.rows.clear()
    world.verdicts["a"] = "misplaced"
    assert "another provider" in world.lookup("/a", ask=cuda).reason
    assert (world.compiles, stored(world)) == (1, [])


def pooled(key, **sizes):
    files = {f"{name}.tensor": StoredFile(size, name) for name, size in sizes.items()}
    return Artifact(key, f"{key}-t00000000", "graph", "CPU", files, 1, 0)


@pytest.mark.parametrize(
    ("most", "taken"), [(152, ""), (151, "a"), (149, "c"), (101, "ac"), (50, "ab"), (0, "abc")]
)
def test_eviction_takes_nothing_that_makes_no_difference(most, taken):
    order = [pooled("a", base=100, a=1), pooled("c", c=50), pooled("b", base=100, b=1)]
    chosen, _ = eviction.choose(order, (), most, lambda _: True)
    assert "".join(sorted(one.key for one in chosen)) == taken
