"""The socket: who may use it, and what bad messages get."""

import contextlib
import json
import os
import queue
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ortcache
from ortcache import _host, host
from ortcache.daemon import server
from tests.support import systems
from tests.support.harness import ROOT, Client, cli, program, run, until


def exchange(client, line):
    client.sendall(line + b"\n")
    return next(m for m in map(json.loads, client.lines()) if "id" in m)


def request(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).encode()


def test_bad_messages_hurt_nobody(cache, path):
    ortcache.lookup(path, wait=True)
    half_sent, deaf, client = cache.connect(), cache.connect(), cache.connect()
    half_sent.sendall(b'{"jsonrpc": "2.0", "me')
    deaf.sendall((request("status") + b"\n") * 900)
    codes = {
        b"nonsense": -32700,
        b"\xff\xfe": -32700,
        b"[" * 100_000: -32700,
        b"[]": -32600,
        b'{"method": "status", "id": 1}': -32600,
        request("reboot"): -32601,
        b'{"jsonrpc": "2.0", "id": 1, "method": "lookup", "params": [1]}': -32602,
        request("lookup"): -32602,
        request("lookup", path="relative.onnx"): -32602,
        request("lookup", path="/a\0b"): -32602,
        request("lookup", path=str(path), wait=-1): -32602,
        request("lookup", path=str(path), ask={"from_the_future": 1}): -32602,
        request("lookup", path="/\ud800"): -32602,
        request("lookup", path=str(path), ask={"env": {"A": "\0"}}): -32602,
        request("lookup", path=str(path), ask={"providers": [1]}): -32602,
        request("lookup", path=str(path), wait=float("nan")): -32602,
        request("watch", folders=["/"], ask={"providers": 1}): -32602,
        request("gc", max_size="big"): -32602,
        request("hello", protocol=0): 2,
    }
    if not systems.WINDOWS:  # there it is a name like any other
        codes[request("loaded", path="/\ud800", key="", error="x")] = -32602
    assert {line: exchange(client, line)["error"]["code"] for line in codes} == codes
    assert (
        exchange(client, request("lookup", path=str(path), wait=True))["result"]["state"] == "hit"
    )
    with pytest.raises(ConnectionError):
        for _ in range(64):
            client.sendall(b"x" * (1 << 20))
    assert ortcache.lookup(path).state == "hit"
    for one in (half_sent, deaf, client):
        one.close()


def test_a_half_sent_message_is_not_waited_for_for_ever(tmp_path):
    board, heard = (
        host.open_switchboard(path := host.socket_path(str(tmp_path)), bool),
        queue.SimpleQueue(),
    )
    threading.Thread(target=lambda: list(map(heard.put, board.ready(8))), daemon=True).start()
    board.listen()
    with Client(path) as theirs:
        theirs.sendall(b"whole\nhalf")
        lines = server._lines(ours := heard.get(timeout=30), 0.01, 0.01)
        assert next(lines) == b"whole"
        with pytest.raises(TimeoutError):
            next(lines)
    ours.close()
    board.close()


def test_sixty_four_clients_at_once(cache, path):
    ortcache.lookup(path, wait=True)
    line = request("lookup", path=str(path), wait=True)

    def ask(client):
        with client:
            return {exchange(client, line)["result"]["state"] for _ in range(20)}

    with ThreadPoolExecutor(64) as pool:
        assert set().union(*pool.map(ask, [cache.connect() for _ in range(64)])) == {"hit"}


@systems.modes
def test_everything_is_private_and_the_daemon_is_light_and_detached(cache, path):
    cache.root.mkdir(mode=0o755)
    ortcache.lookup(path, wait=True)
    for part in (cache.root, *cache.root.rglob("*")):
        assert not stat.S_IMODE(os.lstat(part).st_mode if part.exists() else 0) & 0o077, part
    daemon = psutil.Process(cache.pid())
    assert not [m.path for m in daemon.memory_maps() if "onnx" in m.path or "numpy" in m.path]
    assert (daemon.cwd(), os.getsid(daemon.pid)) == ("/", daemon.pid)
    assert {os.readlink(f"/proc/{daemon.pid}/fd/{fd}") for fd in range(3)} == {"/dev/null"}


@systems.modes
def test_the_client_checks_the_mode(cache, path):
    cli("daemon", "start")
    (cache.root / "daemon.sock").chmod(0o666)
    assert "is open to other users" in ortcache.lookup(path).reason
    assert "chmod go=" in cli("doctor", code=1).stdout
    (cache.root / "daemon.sock").chmod(0o600)


def test_the_client_checks_the_peer(cache, path, monkeypatch):
    cli("daemon", "start")
    with monkeypatch.context() as patch:
        patch.setattr(ortcache._host, "peer_uid", lambda channel: "another")
        assert "served by another user" in ortcache.lookup(path).reason


def test_the_server_checks_the_peer(tmp_path, monkeypatch):
    path, user = host.socket_path(str(tmp_path)), host.user_id()
    listening = server.Server(path, {"ping": lambda params, caller: "pong"})
    listening.listen()
    try:
        with Client(path) as client:
            assert host.peer_uid(client.channel) == user
            assert exchange(client, request("ping"))["result"] == "pong"
        monkeypatch.setattr(host, "user_id", lambda: "another")
        with Client(path) as client, contextlib.suppress(ConnectionError):
            client.sendall(request("ping") + b"\n")
            assert client.recv(1) == b""
    finally:
        listening.close()


def test_the_node_client(cache, path):
    command = [program("node"), ROOT / "examples/lookup.mjs", cli_socket(), path]
    found = json.loads(run(*command).stdout)
    assert (found["state"], found["artifact"]) == ("hit", str(ortcache.lookup(path).artifact))
    assert "onnxruntime 0.1" in json.loads(run(*command, "0.1", code=1).stdout)["reason"]


def cli_socket():
    cli("daemon", "start")
    return json.loads(cli("status", "--json").stdout)["daemon"]["socket"]


@pytest.mark.parametrize("where", ["accepting", "answering with no thread"])
def test_the_server_outlives_an_error(tmp_path, monkeypatch, where):
    def ping(params, caller):
        if params:
            caller.afterwards.append(lambda: 1 / 0)
        return "pong"

    def fail(*arguments):
        raise RuntimeError("can't start new thread")

    listening = server.Server(path := host.socket_path(str(tmp_path)), {"ping": ping})
    listening.listen()
    try:
        with monkeypatch.context() as patch:
            if where == "accepting":
                patch.setattr(server.Server, "_start", fail)
            else:
                patch.setattr(threading.Thread, "start", fail)
            with Client(path) as client:
                client.sendall(request("ping", fail=True) + b"\n")
                if where == "accepting":
                    until(lambda: not listening.is_reachable())
                    listening.listen()  # as the daemon's main thread then does
                else:
                    with contextlib.suppress(ConnectionError):
                        list(client.lines())  # until the server hangs up
        with Client(path) as client:
            assert exchange(client, request("ping"))["result"] == "pong"
    finally:
        listening.close()


@systems.unix("a named pipe is not a file that can be deleted")
def test_a_socket_that_vanishes_while_a_client_connects(cache, monkeypatch):
    cli("daemon", "start")

    def vanished(path):
        raise FileNotFoundError(path)

    with monkeypatch.context() as patch:
        patch.setattr(_host, "is_private", vanished)
        assert not cache.listens()
    assert cache.listens()
