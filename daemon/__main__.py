"""``python -m ortcache.daemon`` detaches, and exits once the daemon answers or has failed to start.

With ``--foreground`` it is the daemon itself.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Callable

from ortcache import host
from ortcache._common.protocol import OrtcacheError, printable

READY = b"ready"


def main() -> int:
    os.umask(0o077)
    os.chdir(host.NOWHERE)
    host.allow_long_paths()
    # In the foreground, whoever started it meant what they set.
    host.become_service(in_background="--foreground" not in sys.argv)
    problem = _run(lambda: None, foreground=True) if "--foreground" in sys.argv else _detach()
    if problem:
        print(printable(problem), file=sys.stderr, flush=True)
    return 1 if problem else 0


def _detach() -> str | None:
    is_daemon, end = host.detach(["-P", "-m", "ortcache.daemon"])
    if not is_daemon:
        with open(end, "rb") as answer:
            said = answer.readline().strip()
        return None if said == READY else os.fsdecode(said) or "it ended while starting"
    with open(end, "wb", buffering=0) as pipe:

        def tell(message: bytes = READY) -> None:
            if not pipe.closed:
                with contextlib.suppress(OSError):  # the app may have given up
                    pipe.write(message.replace(b"\n", b" ") + b"\n")
                pipe.close()

        problem = _run(tell, foreground=False)
        tell(os.fsencode(problem) if problem else READY)
    return None


def _run(ready: Callable[[], None], foreground: bool) -> str | None:
    if host.is_crippled():
        return "this process's limits on files or CPU time are too low for a daemon"
    try:
        # Not before, since on Windows the process that detaches and the daemon share no import.
        from ortcache.daemon.lock import DaemonLock
        from ortcache.store.paths import StorePaths

        store = StorePaths()
        store.create()
        lock = DaemonLock(store.lock)
        if not lock.acquire():
            pid = lock.holder()
            where = f"as process {pid}" if pid else "in another container"
            return f"the daemon is running already, {where}" if foreground else None
        gc.disable()  # until it has loaded, all of which stays
        from ortcache.daemon import lifecycle

        lifecycle.serve(store, lock, ready, foreground)
    except (OrtcacheError, OSError) as error:
        return str(error)
    except Exception as error:
        return f"an internal error in ortcache: {type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    os._exit(main())  # threads that are blocked in a call must not hold up the exit
