"""Machines that start together build each model once. Each ORTCACHE_DIR stands for a machine."""

import contextlib
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from onnx.helper import make_node as node

import ortcache
from ortcache.compiler.sharing import WAITING
from ortcache.config.settings import Remote
from ortcache.store import claims
from ortcache.store.objects import Objects
from tests.store.test_remote import aws, objects, served  # noqa: F401
from tests.support.graphs import model, observe, plain, save, seeded
from tests.support.harness import ORTCACHE, ROOT, cli, run, tool, until
from tests.support.providers import provider

UPLOADS = "[remote]\nupload = true\n"


def at_once(machines, work):
    for machine in machines:
        machine.status()  # starts its daemon
    with ThreadPoolExecutor(len(machines)) as pool:
        return list(pool.map(work, machines))


def key_of(make_cache, path):
    scout = make_cache("scout")
    cli("build", path, env=scout.env)
    return scout.call("peek", path=str(path))["key"]


@contextlib.contextmanager
def claimed(shared, key):
    """Hold the claim as a machine does that is alive and never finishes."""
    (shared / "v1/claims").mkdir(parents=True, exist_ok=True)
    file, ended = shared / f"v1/claims/{key}.0", threading.Event()

    def renew():
        (shared / "next").write_text(f"{'0' * 32} {os.urandom(4).hex()}")
        (shared / "next").replace(file)

    def hold():
        while not ended.wait(1):
            renew()

    renew()
    (thread := threading.Thread(target=hold)).start()
    try:
        yield file
    finally:
        ended.set()
        thread.join()


def waiting(machine):
    return [one["path"] for one in machine.status()["builds"]["running"] if one["doing"] == WAITING]


def test_eight_machines_share_out_eight_builds(make_cache, remote, models):
    paths = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(8)]
    machines = [make_cache(f"machine{number}") for number in range(8)]
    said = at_once(machines, lambda one: cli("push", models, "--json", env=one.env))
    for done in said:
        lines = [json.loads(line) for line in done.stdout.splitlines()]
        assert sorted(line["path"] for line in lines) == list(map(str, paths))
    builds = [machine.counter("builds") for machine in machines]
    assert sum(builds) == 8 and max(builds) < 8
    assert [
        served(machine, path)[0] for machine, path in zip(machines, paths, strict=True)
    ] == builds
    until(lambda: not objects(remote, "v1/claims") and not objects(remote, "v1/uploads"))


def test_eight_cold_apps_compile_once(make_cache, shared, path):
    openvino, machines = provider("openvino"), [make_cache(f"app{number}") for number in range(8)]
    for machine in machines:
        machine.configure(UPLOADS)
    found = at_once(machines, lambda machine: openvino.session(path, env=machine.env))
    assert [one["state"] for one in found] == ["hit"] * 8
    assert sorted(machine.counter("builds") for machine in machines) == [0] * 7 + [1]


def test_other_work_goes_on_and_a_dead_holder_is_replaced(make_cache, cache, shared, models):
    first, second = (save(seeded(seed), models / f"{seed}.onnx") for seed in range(2))
    cache.configure("[build]\njobs = 1")
    with claimed(shared, key_of(make_cache, first)) as file:
        push = subprocess.Popen([ORTCACHE, "push", models], stdout=subprocess.PIPE, text=True)
        assert second.name in push.stdout.readline()
        assert (waiting(cache), cache.counter("builds")) == ([str(first)], 1)
    os.utime(file, (2**32, 2**32))  # the holder's clock was wrong
    assert first.name in push.communicate()[0]
    assert (push.returncode, served(cache, first)) == (0, (2, 0))
    until(lambda: not list(file.parent.iterdir()))


def test_a_reader_waits_for_the_holder_but_a_default_session_does_not(
    make_cache, cache, other, shared, path
):
    builder = make_cache("builder")
    cli("build", path, env=builder.env)
    other.configure(UPLOADS + "[build]\nmin_saving = 0")
    with claimed(shared, builder.call("peek", path=str(path))["key"]), ThreadPoolExecutor() as pool:
        reader = pool.submit(cli, "build", path, env=cache.env)
        for _ in range(2):
            with other.current():
                session = ortcache.session(path)
            assert (session.ortcache.state, observe(session)) == ("building", plain(path))
            until(lambda: waiting(other) and waiting(cache))
        cli("push", path, env=builder.env)
        reader.result()
        assert served(cache, path) == served(other, path) == (0, 1)


def test_a_holder_that_fails_gives_its_claim_up(cache, shared, path):
    cli("push", save(model([node("NoSuchOperator", ["x"], ["y"])]), path), code=1)
    until(lambda: not list((shared / "v1/claims").iterdir()))


def test_a_server_that_ignores_the_condition_and_allows_no_delete(cache, other, aws, path):  # noqa: F811
    at_once([cache, other], lambda machine: cli("push", path, env=machine.env))
    assert 1 <= served(cache, path)[0] + served(other, path)[0] <= 2
    until(lambda: not any(body for name, body in aws.objects.items() if "/claims/" in name))


def test_a_machine_that_may_not_write_builds_by_itself(cache, aws, path):  # noqa: F811
    cache.configure(UPLOADS + "options = { skip_signature = true }")
    assert served(cache, path) == (1, 0)
    assert "without a claim" in cache.history(path)


def test_the_rules_of_a_claim(remote, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(claims.time, "monotonic", lambda: now[0])
    store = Objects(Remote(url=os.environ["ORTCACHE_REMOTE"]))
    with store.connected():
        one, two, three = (claims.Claim(store, "key") for _ in range(3))
        assert not (one.is_held_by_another() or two.is_held_by_another())
        assert (one.take(), two.take()) == (True, False)
        for _ in range(3):
            now[0] += claims.TAKEOVER_SECONDS - 1
            one.renew()
            assert two.is_held_by_another() and three.is_held_by_another()
        now[0] += claims.TAKEOVER_SECONDS
        assert not (two.is_held_by_another() or three.is_held_by_another())
        assert (two.take(), three.take(), three.is_held_by_another()) == (True, False, True)
        one.release()
        assert not one.renew() and three.is_held_by_another(), "a late holder changes nothing"
        two.release()
        assert not three.is_held_by_another() and not objects(remote)
    assert claims.TAKEOVER_SECONDS <= 50


@pytest.mark.usefixtures("cache")
def test_the_dask_example(shared, models, other):
    paths = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(3)]
    env = {"PATH": os.pathsep.join([os.path.dirname(ORTCACHE), os.environ["PATH"]])}
    done = run(tool("dask"), ROOT / "examples/fleet/push_with_dask.py", models, env=env)
    assert done.stdout.count("tcp://127.0.0.1:") == 2
    assert [served(other, path) for path in paths][-1] == (0, 3)
