"""Compile a folder of models on a Dask cluster, each once, into the shared cache.

    ORTCACHE_REMOTE=s3://bucket/ortcache python push_with_dask.py MODELS [SCHEDULER]

Every worker runs the same `ortcache push`, and the commands share the builds out among themselves.
Each needs `ortcache` on its PATH, the models at the same path, and its own credentials. Without a
scheduler's address, this starts two workers on loopback, each with a store of its own.
"""

import os
import subprocess
import sys
import tempfile

from distributed import Client, LocalCluster


def push(models: str, remote: str) -> str:
    """Runs on a worker. Its store is temporary, since only the shared cache is to be filled."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "ORTCACHE_REMOTE": remote, "ORTCACHE_DIR": f"{folder}/store"}
        done = subprocess.run(["ortcache", "push", models], env=env, capture_output=True, text=True)
        subprocess.run(["ortcache", "daemon", "stop"], env=env, capture_output=True, check=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def main() -> None:
    models, *scheduler = sys.argv[1:]
    on_loopback = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with Client(scheduler[0] if scheduler else LocalCluster(**on_loopback)) as client:
        arguments = (os.path.abspath(models), os.environ["ORTCACHE_REMOTE"])
        pushes = {
            worker: client.submit(push, *arguments, workers=worker, pure=False)
            for worker in client.nthreads()
        }
        for worker, future in pushes.items():
            print(f"{worker}:\n{future.result()}")


if __name__ == "__main__":
    main()
