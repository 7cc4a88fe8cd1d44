"""Servers on loopback for testing the shared cache.

``Seaweed`` is a real S3 server. ``Proxy`` breaks a connection in the middle of a transfer.
``LikeAws`` is a mock for the behaviour of AWS that SeaweedFS lacks, such as redirects to a region.
"""

import contextlib
import http.server
import json
import re
import socket
import subprocess
import threading
import time

import obstore
from obstore.store import S3Store

KEY, SECRET = "test-access-key", "test-secret-never-shown"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def variables(port):
    """Return the environment variables that point an S3 client at this port."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }


class Seaweed:
    """A SeaweedFS process with its data in ``folder``. ``until`` waits for a condition."""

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
            return obstore.put(self.store(), "probe", b"x")  # This also creates the bucket.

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
    """Forwards to a port. After ``after`` bytes, it calls ``midway`` and closes the connection."""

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


class LikeAws(http.server.ThreadingHTTPServer):
    """A bucket outside the default region, which anybody may read but nobody may list."""

    REGION = "eu-north-1"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Bucket)
        self.objects, self.signers = {}, set()
        # If set, the next large download is sent slowly for this many seconds and then cut off.
        self.breaks_after = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Bucket(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        given = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        signed = re.search(
            r"Credential=([^/]+)/\d+/([^/]+)/", self.headers.get("Authorization", "")
        )
        server.signers.add(signed and signed[1])
        if self.path == "/cache" or (signed and signed[2] != server.REGION):
            self.answer(301, b"<Code>PermanentRedirect</Code>")
        elif self.command == "PUT" and signed:
            server.objects[self.path] = given
            self.answer(200, b"")
        elif self.command == "PUT" or self.path not in server.objects:
            # Without permission to list, AWS reports a missing object as access denied.
            self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        elif wanted := re.match(r"bytes=(\d+)-", self.headers.get("Range", "")):
            start, size = int(wanted[1]), len(data := server.objects[self.path])
            self.answer(206, data[start:], **{"Content-Range": f"bytes {start}-{size - 1}/{size}"})
        else:
            self.answer(200, server.objects[self.path])

    do_HEAD = do_PUT = do_GET

    def answer(self, status, body, **more):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": '"1"', **more}
        headers |= {
            "Last-Modified": self.date_time_string(0),
            "x-amz-bucket-region": LikeAws.REGION,
        }
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and len(body) > 1 << 22 and (seconds := self.server.breaks_after):
            self.server.breaks_after = 0
            for part in range(4):
                self.wfile.write(body[part << 20 : (part + 1) << 20])
                time.sleep(seconds / 4)
        elif self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
