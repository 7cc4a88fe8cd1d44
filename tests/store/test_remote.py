"""The shared cache. Two ORTCACHE_DIRs stand for two machines."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import obstore
import pytest

import ortcache
from tests.support import s3, systems
from tests.support.apps import session_under
from tests.support.graphs import observe, plain, save, seeded
from tests.support.harness import cli, tool, until


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    running = s3.Seaweed(tool("seaweedfs", "weed"), tmp_path_factory.mktemp("s3"), until)
    yield running
    running.kill()


def use(monkeypatch, port, prefix):
    for name, text in {**s3.variables(port), "ORTCACHE_REMOTE": f"s3://cache/{prefix}"}.items():
        monkeypatch.setenv(name, text)


@pytest.fixture
def bucket(server, monkeypatch, tmp_path):
    use(monkeypatch, server.port, tmp_path.name)
    return server.store(tmp_path.name)


@pytest.fixture
def other(make_cache):
    return make_cache("other")


def objects(bucket, prefix="v1"):
    return {item["path"]: item for page in obstore.list(bucket, prefix) for item in page}


def served(cache, path):
    with cache.current():
        session = ortcache.session(path, wait=True)
    assert (session.ortcache.state, observe(session)) == ("hit", plain(path))
    counters = cache.status()["counters"]
    return counters["builds"], counters["downloads"]


def test_built_once_for_all_with_the_same_toolchain(cache, other, bucket, path, tmp_path):
    assert served(cache, path) == (1, 0)
    assert not objects(bucket), "a remote is read-only by default"
    assert "pushed" in cli("push", path.parent).stdout
    first = objects(bucket)
    assert "present" in cli("push", path).stdout
    assert objects(bucket) == first
    for name in objects(bucket, "v1/manifests"):
        assert str(tmp_path) not in bytes(obstore.get(bucket, name).bytes()).decode()

    elsewhere = save(seeded(0, date="another day"), tmp_path / "elsewhere.onnx")
    assert served(other, elsewhere) == (0, 1)
    assert session_under(tool("older"), elsewhere, env=other.env, wait=True)["state"] == "hit"
    assert (other.counter("builds"), other.counter("downloads")) == (1, 1)


def test_a_changed_object_means_a_local_build_and_can_be_repaired(cache, other, bucket, path):
    cli("push", path)
    name, largest = max(objects(bucket, "v1/files").items(), key=lambda item: item[1]["size"])
    obstore.put(bucket, name, bytes(largest["size"]))
    assert "does not match its SHA-256" in cli("pull", path, code=1, env=other.env).stderr
    assert served(other, path) == (1, 0)
    assert "SHA-256" in cli("status", env=other.env).stdout
    cli("push", path, "--force")
    until(lambda: not other.call("gc", max_size=0)["bytes"])
    cli("pull", path, env=other.env)
    assert served(other, path) == (1, 1)
    assert other.status()["remote"]["problem"] is None


def test_refused_credentials_are_never_shown(cache, bucket, path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret-never-shown")
    assert served(cache, path) == (1, 0)
    assert "403" in cache.status()["remote"]["problem"]
    commands = [("push", path), ("status", "--json"), ("explain", path), ("doctor",), ("config",)]
    shown = "".join(done.stdout + done.stderr for done in (cli(*c, code=None) for c in commands))
    cache.stop()
    stored = b"".join(file.read_bytes() for file in cache.root.glob("*") if file.is_file())
    for secret in ("never-shown", s3.KEY):
        assert secret not in shown
        assert secret.encode() not in stored


def test_a_remote_that_hangs_costs_one_bounded_wait(cache, server, models, monkeypatch):
    cache.configure("[remote]\ntimeout = 1")
    asked, release = threading.Semaphore(0), threading.Event()
    paths = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(3)]
    cli("build", paths[0])
    cache.stop()
    with contextlib.closing(
        s3.Proxy(server.port, 0, lambda: asked.release() or release.wait())
    ) as proxy:
        use(monkeypatch, proxy.port, "hangs")
        assert served(cache, paths[0]) == (1, 0)
        assert not asked.acquire(blocking=False), "a local hit does not ask"
        assert served(cache, paths[1]) == (2, 0)
        assert "no progress for 1 s" in cache.status()["remote"]["problem"]
        asked.acquire(blocking=False)
        assert served(cache, paths[2]) == (3, 0)
        assert not asked.acquire(blocking=False)
        release.set()


def test_the_server_is_killed_in_mid_transfer(cache, other, models, monkeypatch, tmp_path):
    (tmp_path / "s3").mkdir()
    doomed = s3.Seaweed(tool("seaweedfs", "weed"), tmp_path / "s3", until)
    path = save(seeded(0, width=50_000), models / "model.onnx")
    try:
        with contextlib.closing(s3.Proxy(doomed.port, 3_000_000, lambda: None)) as proxy:
            use(monkeypatch, proxy.port, "p")
            assert "upload to the shared cache failed" in cli("push", path, code=1).stderr
        assert not objects(doomed.store("p"), "v1/manifests")
        use(monkeypatch, doomed.port, "p")
        cli("push", path)
        with contextlib.closing(s3.Proxy(doomed.port, 3_000_000, doomed.kill)) as proxy:
            use(monkeypatch, proxy.port, "p")
            assert served(other, path) == (1, 0)
        assert doomed.process.poll() is not None
        assert "download from the shared cache failed" in other.status()["remote"]["problem"]
        assert not other.staged()
    finally:
        doomed.kill()


def test_a_shared_folder_with_uploads_and_concurrent_pushes(make_cache, path, tmp_path):
    machines = [make_cache(name) for name in "abc"]
    for machine in machines:
        machine.configure(f"[remote]\nurl = 'file://{tmp_path}/shared folder'\nupload = true")
    assert "does not have it" in cli("pull", path, code=1, env=machines[0].env).stderr
    until(lambda: not machines[0].model(path))  # so it is not built later either
    (tmp_path / "shared folder").mkdir()
    (tmp_path / "shared folder").chmod(0o770)
    assert served(machines[0], path) == (1, 0)
    until(lambda: machines[0].counter("uploads"))
    modes = {part.stat().st_mode & 0o777 for part in (tmp_path / "shared folder").rglob("*")}
    assert modes == ({0o777, 0o666} if systems.WINDOWS else {0o770, 0o660})
    assert served(machines[1], path) == (0, 1)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda machine: cli("push", path, "--force", env=machine.env), machines[:2]))
    assert served(machines[2], path) == (0, 1)


def test_a_manifest_is_not_believed(cache, other, path, tmp_path, monkeypatch):
    assert "there is no shared cache" in cli("push", path, code=1).stderr
    monkeypatch.setenv("ORTCACHE_REMOTE", f"file://{tmp_path}/shared")
    cli("push", path)
    file = tmp_path / f"shared/v1/manifests/{cache.call('peek', path=str(path))['key']}.json"
    entry = json.loads(file.read_text())
    blobs, data = entry["blobs"], entry["blobs"]["weights.bin"]
    spoiled = [
        ("outside the artifact", entry | {"blobs": blobs | {"../../escape": data}}),
        ("outside the artifact", entry | {"blobs": blobs | {f"{tmp_path}/escape": data}}),
        ("does not load", entry | {"blobs": {n: b for n, b in blobs.items() if b != data}}),
        ("inputs differ", entry | {"manifest": entry["manifest"] | {"interface": [[], [], []]}}),
        ("cannot be read", {"blobs": 1}),
    ]
    for cause, content in spoiled:
        file.write_text(json.dumps(content))
        assert cause in cli("pull", path, code=1, env=other.env).stderr
    assert (other.folders(), list(tmp_path.rglob("escape"))) == ([], [])


@pytest.fixture
def aws(monkeypatch, tmp_path):
    with contextlib.closing(s3.LikeAws()) as mock:
        use(monkeypatch, mock.server_port, "p")
        monkeypatch.delenv("AWS_REGION")
        monkeypatch.setenv("HOME", str(tmp_path))
        # No lookup of credentials may leave this machine.
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{mock.server_port}")
        yield mock


def test_without_the_right_to_list_or_a_region_a_miss_is_a_miss(cache, other, aws, models):
    first, second = (save(seeded(seed), models / f"{seed}.onnx") for seed in range(2))
    assert "does not have it" in cli("pull", first, code=1).stderr
    assert "pushed" in cli("push", first).stdout
    assert served(other, second) == (1, 0)
    assert other.status()["remote"]["problem"] is None
    assert served(other, first) == (1, 1), "the miss did not rest the remote"


@systems.unix("boto3 is installed for Linux only")
def test_profiles_and_unsigned_readers(cache, other, aws, path, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (profiles := tmp_path / ".aws/credentials").parent.mkdir()
    profiles.write_text("[default]\naws_access_key_id = of-profile\naws_secret_access_key = s")
    cli("push", path)
    assert aws.signers - {None} == {"of-profile"}
    profiles.unlink()
    other.configure("[remote]\noptions = { skip_signature = true }")
    assert served(other, path) == (0, 1)


def test_a_download_that_breaks_after_the_timeout_is_resumed(cache, other, aws, models):
    cli("push", path := save(seeded(0, width=40_000), models / "model.onnx"))
    other.configure("[remote]\ntimeout = 2")
    aws.breaks_after = 2.5
    cli("pull", path, env=other.env)
    assert (aws.breaks_after, served(other, path)) == (0, (0, 1))
