"""`gc --remote`, and what obstore does differently from what one would expect."""

import contextlib
import http.server
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest

from ortcache.config.settings import Remote
from ortcache.store import remote as remote_module
from ortcache.store import remote_gc
from ortcache.store.objects import Listed
from ortcache.store.records import TRIED
from tests.store.test_remote import objects, served, use
from tests.support.graphs import layers, save
from tests.support.harness import cli, cli_json, until

DAY = 86400


def age(folder, days):
    for file in folder.rglob("*"):
        os.utime(file, (time.time() - days * DAY,) * 2)


@pytest.mark.parametrize(
    ("before", "max_size", "expected"),
    [
        (None, None, ""),
        (2, None, "ab"),
        (None, 123, ""),
        (None, 122, "a"),
        (None, 111, "ab"),
        (1, 101, "ab"),
        (None, 100, "abc"),
    ],
)
def test_the_oldest_go_and_a_shared_file_counts_once(before, max_size, expected):
    sizes = {"base": 100, "a": 10, "b": 10}
    stored = [
        remote_gc.RemoteArtifact(frozenset({"base", name}), {name: Listed(1, modified, None)})
        for name, modified in (("c", 3), ("a", 1), ("b", 2))
    ]
    chosen = remote_gc.choose(stored, sizes, before=before, max_size=max_size)
    assert "".join(min(one.entries) for one in chosen) == expected


def test_a_new_fine_tune_keeps_its_old_tensors(cache, other, shared, models):
    cli("push", base := save(layers(1, 2, 3), models / "base.onnx"))
    (shared / "v1/files" / ("0" * 64)).write_text("an old leftover")
    (shared / "v1/files" / ("1" * 64)).write_text("a file of a later release")
    (shared / "v1/uploads/dead").write_text("0" * 64)
    (partial := shared / "v1/files" / f"{'3' * 64}#1").write_text("a killed upload")
    age(shared, 100)
    (shared / "v1/manifests/later.json").write_text(f"unreadable {'1' * 64}")
    (shared / "v1/files" / ("2" * 64)).write_text("release 0.2.0 is uploading this")
    cli("push", tuned := save(layers(1, 2, 4), models / "tuned.onnx"))
    before = set(shared.rglob("*"))
    planned = cli_json("gc", "--remote", "--older-than", "30d", "--dry-run")
    assert set(shared.rglob("*")) >= before - set(shared.glob("v1/claims/*"))
    assert cli_json("gc", "--remote", "--older-than", "30d") == planned
    assert len(planned["removed"]) == 1 and not partial.exists()
    assert planned["bytes"] == sum(one.stat().st_size for one in shared.glob("v1/[fm]*/*"))
    assert [(shared / "v1/files" / (n * 64)).exists() for n in "012"] == [False, True, True]
    assert (served(other, tuned), served(other, base)) == ((0, 1), (1, 1))


def test_everything_can_go(cache, remote, path):
    cli("push", path)
    assert "removed 0 artifacts" in cli("gc", "--remote", "--older-than", "1h").stdout
    assert "removed 1 artifact" in cli("gc", "--remote", "--max-size", "0").stdout
    until(lambda: not objects(remote))


@pytest.mark.parametrize("first", ["upload", "gc"])
def test_an_upload_that_relies_on_old_files_meets_a_gc(cache, other, remote, models, first):
    """Each side is stopped at its worst moment, while the other goes as far as it can."""
    cli("push", save(layers(1, 2, 3), models / "base.onnx"))
    cli("build", tuned := save(layers(1, 2, 4), models / "tuned.onnx"))
    reply = cache.call("export", path=str(tuned), wait=True)
    graph = os.path.basename(reply["artifact"]).removeprefix(
        os.path.basename(reply["folder"]) + "-"
    )
    places = reply["places"] | {graph: reply["artifact"], TRIED: f"{reply['folder']}/{TRIED}"}
    settings, umask = Remote(url=os.environ["ORTCACHE_REMOTE"]), os.umask(0o022)
    uploader = remote_module.SharedCache(settings)
    collector = remote_gc.Collector(settings, lambda _: None)
    for_gc = collector._objects

    def upload():
        uploader.push([reply["key"]], cache.root / reply["folder"], places, False, lambda *_: None)

    def collect():
        return collector.collect(older_than=None, max_size=0, dry_run=False)

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(os.umask, umask)
        if first == "upload":
            write, results = uploader._write_entry, []
            uploader._write_entry = lambda entry: results.append(collect()) or write(entry)
            upload()
        else:
            delete, uploads, lock = for_gc.delete, [], threading.Lock()

            def delete_later(name):
                with lock:
                    if not uploads:
                        uploads.append(pool.submit(upload))
                        until(lambda: uploads[0].done() or objects(remote, "v1/uploads"))
                delete(name)

            for_gc.delete = delete_later
            results = [collect()]
            uploads[0].result()
    assert len(results[0]["removed"]) == 1
    assert served(other, tuned) == (0, 1)


@pytest.mark.parametrize("unreadable", ["manifests", "claims", "silent"])
def test_what_gc_cannot_read_stops_it(cache, unreadable, monkeypatch):
    deleted, ended = [], threading.Event()
    item = "<Contents><Key>p/%s/x</Key><Size>1</Size>"
    item += "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"

    class Bucket(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 404, "<Code>NoSuchKey</Code>"
            if unreadable == "silent":
                ended.wait()
            elif listed := re.search(r"prefix=p/(v1/\w+)", unquote(self.path)):
                status, body = 200, f"<ListBucketResult>{item % listed[1]}</ListBucketResult>"
            elif unreadable in self.path:
                status, body = 403, "<Code>AccessDenied</Code>"
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def do_DELETE(self):
            deleted.append(self.path)

        do_POST = do_DELETE

    cache.configure("[remote]\ntimeout = 1" if unreadable == "silent" else "")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use(monkeypatch, server.server_port, "p")
        said = cli("gc", "--remote", code=1).stderr
        ended.set()
        server.shutdown()
    assert not deleted and ("AccessDenied" in said) == (unreadable != "silent"), said


def test_without_a_shared_cache(cache, tmp_path):
    assert "there is no shared cache" in cli("gc", "--remote", code=1).stderr
    env = {"ORTCACHE_REMOTE": (tmp_path / "misspelt").as_uri()}
    assert "there is no folder" in cli("gc", "--remote", code=1, env=env).stderr


def test_the_endpoint_that_is_only_for_s3(cache, other, bucket, path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace("http", "https"))
    cli("push", path)
    assert served(other, path) == (0, 1)


@pytest.mark.parametrize("code", ["BlobNotFound", "ContainerNotFound"])
def test_a_missing_azure_container_is_no_empty_cache(cache, path, code):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = f"<Error><Code>{code}</Code></Error>".encode()
            self.send_response(404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "ORTCACHE_REMOTE": "az://cache",
            "AZURE_STORAGE_ACCOUNT_NAME": "account",
            "AZURE_STORAGE_ACCOUNT_KEY": "c2VjcmV0",
            "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        said = " ".join(cli("pull", path, code=1, env=env).stderr.split())
        server.shutdown()
    assert ("does not have it" if code == "BlobNotFound" else code) in said
