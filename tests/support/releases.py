"""Comparing hits with plain sessions under each release of onnxruntime."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.graphs import save
from tests.support.harness import ORTCACHE, tool

# Those that `make tools` installs, and the one in the test environment itself.
RELEASES = os.environ.get("ORTCACHE_TEST_RELEASES", "1.20 1.22 1.24 1.30 newest").split()


def python_of(release):
    return sys.executable if release == "newest" else tool(f"onnxruntime-{release}")


def save_with_feeds(made, feeds, path):
    save(made, path)
    Path(f"{path}.feeds").write_bytes(pickle.dumps(feeds))
    return path


def compare(release, paths, apps=1):
    """The verdict of `compare_app.py` on each path."""
    command = [
        ORTCACHE,
        "run",
        "--",
        python_of(release),
        Path(__file__).with_name("compare_app.py"),
    ]

    def through(share):
        found = {}
        while left := share[len(found) :]:
            done = subprocess.run([*command, *left], capture_output=True, text=True, timeout=3600)
            lines = done.stdout.splitlines()
            verdicts = [line for line in lines if line != "plain"]
            if len(verdicts) < len(left):
                assert done.returncode < 0 or lines, done.stderr
                ours = lines[-1:] == ["plain"]
                verdicts.append(f"wrong: exit {done.returncode}" if ours else "unrunnable")
            found |= dict(zip(left, verdicts, strict=False))
        return found

    with ThreadPoolExecutor(apps) as pool:
        shares = pool.map(through, [paths[i::apps] for i in range(apps)])
        return {path: verdict for share in shares for path, verdict in share.items()}
