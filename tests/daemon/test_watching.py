import contextlib
import os
import shutil
from pathlib import Path

import psutil
import pytest
from watchdog.events import FileCreatedEvent

import ortcache
from ortcache import host
from ortcache.config.settings import Watch
from ortcache.daemon.watch.events import BURST_EVENTS, Watchdog
from ortcache.daemon.watch.tree import Tree
from tests.support import systems
from tests.support.graphs import observe, plain, save, seeded
from tests.support.harness import ORTCACHE, cli, freeze, missing, program, run, until


def root(cache):
    return cache.status()["watched"][0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Watch(), {"a.onnx", "B.ONNX", "old/c.onnx", "x/y/d.onnx", "linked/e.onnx"}),
        (Watch(exclude=("old", "x/*/d.onnx", "b.*")), {"a.onnx", "linked/e.onnx"}),
        (Watch(include=("*.bin", "x/**/*.onnx")), {"f.bin", "x/y/d.onnx"}),
    ],
)
@systems.links
def test_what_a_scan_finds(settings, expected, models, tmp_path):
    names = [
        "a.onnx",
        "B.ONNX",
        "old/c.onnx",
        "x/y/d.onnx",
        "../elsewhere/e.onnx",
        "f.bin",
        "._a.onnx",
    ]
    names += [
        f"{folder}/no.onnx" for folder in (".git", "x/node_modules", "env/lib", "store/staging")
    ]
    for name in [*names, "env/pyvenv.cfg", "store/artifacts-v1/x"]:
        (models / name).parent.mkdir(parents=True, exist_ok=True)
        (models / name).touch()
    for link, target in {"linked": "../elsewhere", "x/up": "..", "self": "self", "x2": "x"}.items():
        (models / link).symlink_to(target)
    tree = Tree(str(models), settings)
    assert sorted(os.path.relpath(path, models) for path in tree.models()) == sorted(expected)
    held = {name for name in names if ".." not in name and tree.includes(str(models / name))}
    assert held == expected - {"linked/e.onnx"}


def test_the_store_may_lie_in_a_watched_folder(cache, tmp_path, path):
    cli("watch", tmp_path)
    cache.await_build(path, 1)
    cache.await_build(shutil.copy(path, tmp_path / "later.onnx"), 1)
    assert len(cache.status()["models"]) == 2


@systems.links
def test_folders_that_are_moved_in_renamed_and_moved_out(cache, models, tmp_path, path):
    link = tmp_path / "link"
    link.symlink_to(models)
    cli("watch", link)
    shutil.copytree(models, tmp_path / "outside")
    (tmp_path / "outside").rename(models / "in")
    cache.await_build(link / "in/model.onnx", 1)
    for number in range(5):
        (models / "new").mkdir()
        (models / "new").rename(models / str(number))
        shutil.copy(path, models / str(number))
        cache.await_build(link / str(number) / "model.onnx", 1)
    (models / "in").rename(tmp_path / "outside")
    until(lambda: not cache.model(link / "in/model.onnx"))


def watches(cache):
    infos = Path(f"/proc/{cache.pid()}/fdinfo").iterdir()
    with contextlib.suppress(OSError):
        return [line for info in infos for line in info.read_text().splitlines() if "wd:" in line]


@systems.links
def test_skipped_folders_cost_no_watch_and_a_rename_no_scan(cache, models, tmp_path):
    for name in ("node_modules", ".git", "env", "kept"):
        for number in range(20):
            (models / name / str(number)).mkdir(parents=True)
    (models / "env/pyvenv.cfg").touch()
    (models / "later.onnx").symlink_to(tmp_path / "outside.bin")
    cli("watch", models)
    until(lambda: len(watches(cache) or ()) == 22)
    # No event tells of this one, so only a full scan would find it.
    save(seeded(1), tmp_path / "outside.bin")
    (models / "kept").rename(models / "renamed")
    cache.await_build(save(seeded(0), models / "renamed/7/model.onnx"), 1)
    assert (len(watches(cache)), cache.model(models / "later.onnx")) == (22, {})
    (models / "renamed/pyvenv.cfg").touch()
    until(lambda: len(watches(cache) or ()) == 1 and not cache.status()["models"])


@systems.links
def test_a_link_to_a_folder_is_renamed(cache, models, tmp_path):
    (tmp_path / "outside").mkdir()
    (models / "a").symlink_to(tmp_path / "outside")
    cli("watch", models)
    (models / "a").rename(models / "b")
    for seed in range(2):
        save(seeded(seed), tmp_path / f"outside/{seed}.onnx")
        cache.await_build(models / f"b/{seed}.onnx", seed + 1)


@systems.modes
def test_a_change_of_attributes_alone_is_an_event(cache, models, path):
    cli("watch", models)
    cache.await_build(path, 1)
    before = cache.counter("hashed_bytes")
    path.chmod(0o600)
    until(lambda: cache.counter("hashed_bytes") > before)


@pytest.mark.parametrize("source", list(filter(None, (host.folder_events(), Watchdog))))
def test_each_source_of_events(source, models, path):
    def heard(change):
        until(lambda: change in list(events.read(0.1)))

    with contextlib.closing(source(str(models))) as events:
        events.add(f"{models}{os.sep}")
        path.chmod(0o400)
        heard((str(path), False))
        (models / "new").mkdir()
        heard((str(models / "new"), True))
        assert events.has(f"{models}{os.sep}")


def test_the_root_is_moved_deleted_and_made_again(cache, models, path):
    cli("watch", models)
    cache.await_build(path, 1)
    models.rename(models.with_name("moved"))
    until(lambda: root(cache)["problem"] == "the folder does not exist")
    assert "degraded" in cli("status").stdout
    until(lambda: not cache.model(path))
    cli("daemon", "restart")
    cache.await_build(save(seeded(1), path), 2)
    shutil.rmtree(models)
    cache.await_build(save(seeded(2), path), 3)
    until(lambda: root(cache)["mode"] == "events")
    cache.await_build(save(seeded(3), path), 4)


@systems.unix("it needs the size of the queue of inotify")
def test_lost_events_call_for_a_scan(cache, models, path):
    cli("watch", models)
    cache.await_build(path, 1)
    daemon = psutil.Process(cache.pid())
    freeze(daemon)
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    noise = [models / "a", models / "b"]
    for number in range(limit + 10):
        noise[number % 2].touch()
    save(seeded(1), path)
    daemon.resume()
    cache.await_build(path, 2)


@pytest.mark.parametrize("settings", ["poll = true", "rescan = '0.3s'"])
@systems.links
def test_changes_that_raise_no_event(cache, models, tmp_path, settings):
    cache.configure(f"[watch]\nfolders = ['models']\n{settings}")
    target, link = save(seeded(0), tmp_path / "outside.bin"), models / "model.onnx"
    link.symlink_to(target)
    cli("daemon", "start")
    cache.await_build(link, 1)
    assert root(cache)["mode"] == ("polling" if "poll" in settings else "events")
    save(seeded(1), target)
    cache.await_build(link, 2)
    save(seeded(2), target)
    assert observe(ortcache.session(link)) == plain(seeded(2))


@systems.namespaces
def test_running_out_of_watches(cache, models, path):
    """The daemon gets a user namespace of its own, with a limit of its own."""
    for number in range(10):
        (models / str(number)).mkdir()
    start = f"echo 5 > /proc/sys/user/max_inotify_watches && {ORTCACHE} daemon start"
    if run(program("unshare"), "--map-root-user", "sh", "-c", start, code=None).returncode:
        missing("there are no user namespaces")
    cli("watch", models)
    until(lambda: root(cache)["mode"] == "polling")
    assert "degraded: it is polled" in cli("status").stdout
    for number in range(10):
        shutil.copy(path, models / str(number))
    until(lambda: cache.status()["totals"] == {"ready": 11})


def test_settings_are_followed_and_a_mistake_in_them_is_reported(cache, models, path):
    cli("daemon", "start")
    cache.configure(
        "[watch]\nfolders = [{path = 'models', recipes = 'b'}]\n[recipes.b]\noptimization = 'basic'"
    )
    cache.await_build(path, 1)
    assert ortcache.lookup(path, recipe="b").state == "hit"
    assert "watched by the settings" in cli("unwatch", models, code=1).stderr
    cache.configure("[watch]\nfolder = 'models'")
    assert "did you mean 'folders'" in cache.status()["daemon"]["problems"][0]
    assert root(cache)["recipes"] == ["b"]


@pytest.mark.parametrize("is_reported", [True, False])
def test_a_burst_calls_for_a_scan_where_no_loss_is_reported(models, monkeypatch, is_reported):
    monkeypatch.setattr(host, "REPORTS_LOST_EVENTS", is_reported)
    with contextlib.closing(Watchdog(str(models))) as events:
        for number in range(BURST_EVENTS):
            events.dispatch(FileCreatedEvent(str(models / str(number))))
        heard = [change for _ in range(BURST_EVENTS + 2) for change in events.read(0)]
    assert (len(heard), None in heard) == (BURST_EVENTS + (not is_reported), not is_reported)


def test_a_folder_that_is_moved_out_takes_its_models_along(cache, models, tmp_path):
    cli("watch", models)
    save(seeded(0), tmp_path / "outside/model.onnx").parent.rename(models / "in")
    cache.await_build(models / "in/model.onnx", 1)
    until(lambda: not cache.workers())
    (models / "in").rename(tmp_path / "outside")
    until(lambda: not cache.status()["models"])
