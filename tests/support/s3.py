"""A real S3 server on loopback, and a proxy that can spoil what comes from it."""

import contextlib
import json
import socket
import subprocess
import threading

import obstore
from obstore.store import S3Store

KEY, SECRET = "test-access-key", "test-secret-never-shown"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def variables(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }


class Seaweed:
    def __init__(self, weed, folder, until):
        identity = {
            "name": "test",
            "actions": ["Admin"],
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}"
            for part in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        flags = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 2000,
            "master.electionTimeout": "300ms",
            "master.heartbeatInterval": "50ms",
            "volume.max": 30,
            "volume.minFreeSpace": 0,
            "s3.port.iceberg": 0,
            "s3.config": folder / "s3.json",
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            until(self._takes_objects)
        except BaseException:
            self.kill()
            raise

    def _takes_objects(self):
        assert self.process.poll() is None, "the server did not start"
        with contextlib.suppress(Exception):
            socket.create_connection(("127.0.0.1", self.port)).close()
            return obstore.put(self.store(), "probe", b"x")  # which also makes the bucket

    def store(self, prefix=None):
        config = {name.lower(): text for name, text in variables(self.port).items()}
        return S3Store(
            "cache",
            prefix=prefix,
            config=config,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def kill(self):
        self.process.kill()
        self.process.wait()


class Proxy:
    """Passes bytes on, and calls ``midway`` and hangs up once so many have passed."""

    def __init__(self, port, after, midway):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.left, self.midway, self.sockets = after, midway, [self.listener]
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                self.sockets.append(client)
                try:
                    server = socket.create_connection(("127.0.0.1", port))
                except OSError:
                    client.close()
                    continue
                self.sockets.append(server)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.left -= len(data)
                if self.left < 0:
                    self.midway()
                    break
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        for one in self.sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()
