"""What programs rely on. This may grow; nothing in it may go or change."""

import inspect

import onnxruntime
import typer

import ortcache
import ortcache.model
from ortcache.cli.app import app
from ortcache.daemon import methods
from tests.support.harness import cli_json

WAY = "--provider --option --recipe --python --json"
COMMANDS = {
    **dict.fromkeys(("build", "pull"), WAY),
    **dict.fromkeys(("ls", "rm", "pin", "unpin"), "--json"),
    **dict.fromkeys(("unwatch", "hash", "inspect", "diff", "explain", "doctor"), "--json"),
    **dict.fromkeys(("daemon start", "daemon stop", "daemon restart", "daemon uninstall"), ""),
    "run": "--summary --wait --require-hit --python-only",
    "env": "--cflags --native-dir --shell --unset --json",
    **dict.fromkeys(("enable", "disable"), "--json"),
    "watch": WAY + " --include --exclude --dry-run",
    "export": WAY + " --apps --portable",
    "keygen": "",
    "verify": "--python --json",
    "clear": "--yes --json",
    "lookup": WAY + " --wait",
    "push": WAY + " --force",
    "status": "--all --watch --zero --json",
    "gc": "--max-size --older-than --remote --dry-run --json",
    "config": "--example --json",
    "daemon run": "--detach",
    "daemon logs": "--lines --follow",
    "daemon install": "--enable",
}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, name + " ")
        else:
            yield prefix + name, command


def test_python():
    assert set(ortcache.__all__) == {
        "Lookup",
        "SessionOptions",
        "__version__",
        "install",
        "lookup",
        "session",
    }
    assert issubclass(ortcache.SessionOptions, onnxruntime.SessionOptions)
    orts = list(inspect.signature(onnxruntime.InferenceSession).parameters)
    for function, wait in ((ortcache.session, None), (ortcache.lookup, False)):
        parameters = inspect.signature(function).parameters
        assert list(parameters) == [*orts[:-1], "wait", "recipe", "kwargs"]
        assert parameters["wait"].default is wait
    assert set(ortcache.model.__all__) == {
        "HASH_VERSION",
        "Difference",
        "Fingerprint",
        "ModelError",
        "Report",
        "diff",
        "fingerprint",
        "inspect",
    }


def test_commands():
    found = dict(commands(typer.main.get_command(app)))
    flags = {
        name: {o for p in c.params for o in p.opts if o.startswith("--")}
        for name, c in found.items()
    }
    assert flags == {name: set(written.split()) for name, written in COMMANDS.items()}
    assert all("Example: " in c.help for name, c in found.items() if " " not in name)


def test_protocol_methods():
    assert set(methods.NAMES) == {
        *("hello", "lookup", "peek", "loaded", "build", "push", "pull", "watch", "unwatch"),
        *("status", "explain", "gc", "verify", "shutdown"),
        *("missed", "zero", "ls", "rm", "clear", "pin", "unpin", "export", "ways", "keep"),
    }


def test_json_keys(cache, path):
    found = cli_json("lookup", path, "--wait")
    assert list(found) == ["state", "artifact", "load_options", "reason"]
    assert set(found["load_options"]) == {
        "session_options",
        "config_entries",
        "dimensions",
        "denotations",
        "providers",
        "provider_options",
    }
    for _ in ("running", "stopped"):
        status = cli_json("status")
        assert set(status["daemon"]) >= {"running", "pid", "socket"}
        assert set(status["models"][0]) == {"path", "state", "reason", "structure", "weights"}
        assert set(status["counters"]) >= {
            "hits",
            "misses",
            "builds",
            "build_failures",
            "hashed_bytes",
        }
        assert set(status["store"]) == {"artifacts", "bytes", "max_bytes"}
        cache.stop()
