"""Runs a command as in a container: read-only throughout, as another user, and with no home."""

import json
import re
import sys

from tests.support.harness import missing, run

NOBODY = 65534
# Everything is mounted anew below a root of its own, which this user can enter.
IMAGE = """import json, os, subprocess, sys
root, user, places, command, variables = json.loads(sys.argv[1])
mount = lambda *words: subprocess.run(["mount", *words], check=True)
mount("-t", "tmpfs", "-o", "mode=755", "none", root)
for place in places:
    source, _, target = place.partition("=")
    if os.path.islink(source) and not target:
        os.symlink(os.readlink(source), root + source)
    elif os.path.exists(source):
        target = root + (target or source)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.makedirs(target, exist_ok=True) if os.path.isdir(source) else open(target, "x").close()
        mount("--rbind", source, target)
        if source not in ("/proc", "/sys", "/dev"):
            mount("-o", "remount,bind,ro", target)
mount("-o", "remount,bind,ro", root)
os.chroot(root)
os.chdir("/")
os.setgid(user)
os.setuid(user)
os.execve(command[0], command, variables)"""


def run_in_image(scratch, places, *command, user=NOBODY, code=0, **env):
    """The image has only these places, each given as "path" or "path=its path in the image"."""
    if run("unshare", "-m", "true", code=None).returncode:
        missing("a mount namespace needs root")
    (root := scratch / "root").mkdir(exist_ok=True)
    places = ["/proc", "/sys", "/dev", *places]
    job = [root, int(user), places, command, {"ORT_DISABLE_TELEMETRY": "1", **env}]
    return run(
        "unshare", "-m", sys.executable, "-c", IMAGE, json.dumps(job, default=str), code=code
    )


def with_libraries(*programs):
    """Return the places for these programs and the shared libraries that they need."""
    needed = re.findall(r"(/\S+) \(0x", "".join(run("ldd", one).stdout for one in programs))
    return [f"{path}={path}" for path in dict.fromkeys([*map(str, programs), *needed])]
