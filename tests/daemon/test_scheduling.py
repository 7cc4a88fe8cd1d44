"""Which build runs when, and for how long a model is remembered."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ortcache
from ortcache.workers.process import Pool, WorkerError, WorkerGroup
from tests.support import systems
from tests.support.graphs import save, seeded
from tests.support.harness import cli, run, until

LOOKUP = "import sys, ortcache; assert ortcache.lookup(sys.argv[1], wait=True).state == 'hit'"


def running(cache):
    return sorted(build["path"] for build in cache.status()["builds"]["running"])


def test_a_waiter_passes_the_background_and_runs_at_normal_priority(cache, models, tmp_path, gate):
    for seed in range(3):
        save(seeded(seed), models / f"{seed}.onnx")
    cli("watch", models)
    background = psutil.Process(gate.await_arrival())
    until(lambda: cache.status()["builds"]["queued"] == 2)
    asked, waited, late = (save(seeded(seed), tmp_path / f"{seed}.onnx") for seed in (7, 8, 9))
    ortcache.lookup(asked)
    with ThreadPoolExecutor() as pool:
        pool.submit(ortcache.lookup, waited, wait=True)
        assert psutil.Process(gate.await_arrival(2)).nice() < background.nice()
        pool.submit(ortcache.lookup, late, wait=True)
        until(lambda: cache.status()["builds"]["queued"] == 4)
        assert len(running(cache)) == 2
        assert str(waited) in running(cache)
        gate.open()
    until(lambda: cache.counter("builds") == 6)
    built = [line for line in cli("daemon", "logs").stdout.splitlines() if "built:" in line]
    # The builds that callers wait for run beside the others, and so may end at any time.
    unwaited = [line for line in built if str(waited) not in line and str(late) not in line]
    assert [str(asked) in line for line in unwaited] == [False, True, False, False]


def test_a_build_of_content_that_is_gone_is_cancelled(cache, models, path, gate):
    cli("watch", models)
    first = gate.await_arrival()
    save(seeded(1), path)
    gate.await_arrival(2)
    assert not psutil.pid_exists(first)
    gate.open()
    cache.await_build(path, 1)


def test_but_not_while_somebody_waits_for_it(cache, path, gate):
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(ortcache.lookup, path, wait=True)
        first = gate.await_arrival()
        save(seeded(1), path)
        assert ortcache.lookup(path).state == "building"
        assert psutil.pid_exists(first)
        gate.open()
        assert waiter.result().artifact == ortcache.lookup(path).artifact
    assert cache.counter("builds") == 2


def test_what_was_asked_for_is_rebuilt_unasked_and_as_asked(cache, path):
    options = ortcache.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")
    ortcache.lookup(path, options, wait=True)
    cli("daemon", "restart")
    path.unlink()
    until(lambda: not cache.model(path))
    save(seeded(1), path)
    cache.await_build(path, 2)
    assert ortcache.lookup(path, options).state == "hit"
    until(lambda: not cache.workers())


def test_demand_expires(cache, path):
    cache.configure("[build]\nremember = '1s'")
    ortcache.lookup(path, wait=True)
    until(lambda: not cache.model(path))
    assert cache.status()["store"]["artifacts"] == 1


@systems.shell
def test_demand_ends_with_its_interpreter(cache, path, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    run(
        tmp_path / "env/bin/python",
        "-c",
        LOOKUP,
        path,
        env={"PYTHONPATH": ":".join(sys.path), "ORTCACHE_DAEMON_PYTHON": sys.executable},
    )
    shutil.rmtree(tmp_path / "env")
    save(seeded(1), path)
    until(lambda: not cache.model(path))
    assert (cache.counter("builds"), cache.counter("build_failures")) == (1, 0)


def test_a_parallel_step_is_hurried_and_cancelled_with_its_build():
    group = WorkerGroup(Pool(), urgent=False)
    earlier = group.parallel_group()
    group.hurry()
    group.cancel()
    for step in (earlier, group.parallel_group()):
        assert step.urgent
        with pytest.raises(WorkerError, match="cancelled"):
            step.run_file_job("reset")
