"""The files that make the daemon a user service, under systemd or launchd, or from log-on."""

import plistlib
import subprocess
import sys
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template

from ortcache import host, paths
from ortcache.protocol import OrtcacheError, one_line

LABEL = "dev.ortcache.daemon"
RUN_KEY = "HKCU\\Software\\Microsoft\\Windows\\CurrentVersion\\Run"
_MAX_RUN_COMMAND = 260
_STARTER = """# Starts ortcache's daemon at log-on. `ortcache daemon uninstall` removes it.
import os
import runpy

os.environ.update({env!a})
runpy.run_module("ortcache.daemon", run_name="__main__")
"""


@dataclass(frozen=True)
class Service:
    file: Path
    text: str
    enable: list[list[str]]
    disable: list[list[str]]
    # Whether disabling it also stops the daemon.
    is_supervised: bool = True


def for_this_host() -> Service:
    command = [sys.executable, "-P", "-m", "ortcache.daemon", "--foreground"]
    env = {"ORTCACHE_DIR": paths.chosen_dir(), "ORTCACHE_CONFIG": paths.config_file()}
    return {"systemd": systemd, "launchd": launchd, "logon": logon}[host.SERVICE_MANAGER](
        command, env
    )


def systemd(command: list[str], env: dict[str, str]) -> Service:
    text = Template(files(__package__).joinpath("ortcache.service").read_text()).substitute(
        command=" ".join(map(_quoted, command)).replace("$", "$$"),
        environment="\n".join(f"Environment={_quoted(f'{k}={v}')}" for k, v in env.items()),
    )
    file = Path(host.config_home(), "systemd/user/ortcache.service")
    control = ["systemctl", "--user"]
    return Service(
        file,
        text,
        enable=[[*control, "daemon-reload"], [*control, "enable", "--now", file.name]],
        disable=[[*control, "disable", "--now", file.name]],
    )


def launchd(command: list[str], env: dict[str, str]) -> Service:
    agent = {
        "Label": LABEL,
        "ProgramArguments": command,
        "EnvironmentVariables": env,
        "RunAtLoad": True,
        # Any other kind is throttled, also while an app waits for it.
        "ProcessType": "Interactive",
        "KeepAlive": {"SuccessfulExit": False},
    }
    file = Path.home() / f"Library/LaunchAgents/{LABEL}.plist"
    domain = f"gui/{host.user_id()}"
    return Service(
        file,
        plistlib.dumps(agent).decode(),
        enable=[["launchctl", "bootstrap", domain, str(file)]],
        disable=[["launchctl", "bootout", f"{domain}/{LABEL}"]],
    )


def logon(command: list[str], env: dict[str, str]) -> Service:
    """The user's Run key takes no rights. It takes no variables either, so a script has those."""
    file = Path(host.config_home(), "ortcache", "start.pyw")
    start = [str(Path(command[0]).with_name("pythonw.exe")), "-P", str(file)]
    if len(line := subprocess.list2cmdline(start)) > _MAX_RUN_COMMAND:
        hint = "install ortcache at a shorter path; any app starts the daemon all the same"
        raise OrtcacheError(f"Windows runs no command at log-on that is as long as {line}", hint)
    value = [RUN_KEY, "/v", "ortcache", "/f"]
    return Service(
        file,
        _STARTER.format(env=env),
        enable=[["reg", "add", *value, "/d", line], start],
        disable=[["reg", "delete", *value]],
        is_supervised=False,
    )


def carry_out(commands: list[list[str]]) -> str | None:
    """Run the service manager's commands, and return the first complaint, if any."""
    for command in commands:
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=60
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{command[0]} cannot be run: {error}"
        if done.returncode:
            return one_line(done.stderr or f"{command[0]} exited with {done.returncode}")
    return None


def _quoted(word: str) -> str:
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%")):
        word = word.replace(special, escaped)
    return f'"{word}"'
