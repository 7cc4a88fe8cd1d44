"""Compares hits with plain sessions under each release of onnxruntime.

Some models crash some releases, so the comparison runs in a separate app, ``compare_app.py``. After
a crash the app is started again with the remaining models.
"""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.graphs import save
from tests.support.harness import ORTCACHE, tool

# The releases that `make tools` installs. "newest" is the one in the tests' own environment.
RELEASES = os.environ.get("ORTCACHE_TEST_RELEASES", "1.20 1.22 1.24 1.30 newest").split()


def python_of(release):
    return sys.executable if release == "newest" else tool(f"onnxruntime-{release}")


def save_with_feeds(made, feeds, path):
    save(made, path)
    Path(f"{path}.feeds").write_bytes(pickle.dumps(feeds))
    return path


def compare(release, paths, apps=1):
    """Return the verdict of `compare_app.py` for each path, using this many parallel apps."""
    command = [
        ORTCACHE,
        "run",
        "--",
        python_of(release),
        Path(__file__).with_name("compare_app.py"),
    ]

    def run_share(share):
        found = {}
        while remaining := share[len(found) :]:
            done = subprocess.run(
                [*command, *remaining], capture_output=True, text=True, timeout=3600
            )
            lines = done.stdout.splitlines()
            verdicts = [line for line in lines if line != "plain"]
            if len(verdicts) < len(remaining):
                assert done.returncode < 0 or lines, done.stderr
                plain_session_ran = lines[-1:] == ["plain"]
                verdicts.append(
                    f"wrong: exit {done.returncode}" if plain_session_ran else "unrunnable"
                )
            found |= dict(zip(remaining, verdicts, strict=False))
        return found

    with ThreadPoolExecutor(apps) as pool:
        shares = pool.map(run_share, [paths[i::apps] for i in range(apps)])
        return {path: verdict for share in shares for path, verdict in share.items()}
