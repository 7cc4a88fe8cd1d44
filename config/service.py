"""The daemon as a user service: a systemd unit, a launchd agent, or a script for Windows' log-on.

The files contain paths, which may have any character. Each path is escaped for its format, or is
refused if the format cannot hold it, so that no part of a path ever becomes a directive.
"""

import plistlib
import re
import subprocess
import sys
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from string import Template

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError, one_line

LABEL = "dev.ortcache.daemon"
RUN_KEY = "HKCU\\Software\\Microsoft\\Windows\\CurrentVersion\\Run"
_MAX_RUN_COMMAND = 260
# systemd takes only valid UTF-8. Python represents the bytes that are not as surrogates.
_NOT_IN_UNIT = re.compile("[\ud800-\udfff\ufdd0-\ufdef\ufffe\uffff]")
# XML has no form for most control characters, and plistlib changes a carriage return.
_NOT_IN_PLIST = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
# systemd refuses these in the path of a program. It expands $ in argv[0], but not in the path.
_NOT_IN_UNIT_PROGRAM = re.compile(r"""[\x00-\x1f\x7f"'\\$]""")
_STARTER = """# Starts ortcache's daemon at log-on. `ortcache daemon uninstall` removes it.
import os
import runpy

os.environ.update({env!a})
runpy.run_module("ortcache.daemon", run_name="__main__")
"""


@dataclass(frozen=True)
class Service:
    """A service file, and the commands that enable and disable it."""

    file: Path
    text: str
    enable: list[list[str]]
    disable: list[list[str]]
    # Whether disabling it also stops the daemon.
    is_supervised: bool = True
    # The commands that make the service manager read the file again.
    reload: list[list[str]] = field(default_factory=list)


def for_this_host() -> Service:
    command = [sys.executable, "-P", "-m", "ortcache.daemon", "--foreground"]
    env = {"ORTCACHE_DIR": paths.chosen_dir(), "ORTCACHE_CONFIG": paths.config_file()}
    return _describe(command, env)


def for_removal() -> Service:
    """Removing needs only the file's place and the commands, whatever the present paths are."""
    return _describe(["python"], {})


def _describe(command: list[str], env: dict[str, str]) -> Service:
    managers = {"systemd": systemd, "launchd": launchd, "logon": logon}
    return managers[host.SERVICE_MANAGER](command, env)


def systemd(command: list[str], env: dict[str, str]) -> Service:
    _refuse_characters(_NOT_IN_UNIT, [*command, *env.values()], "a systemd unit")
    if _NOT_IN_UNIT_PROGRAM.search(command[0]):
        command = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
    template = Template(files(__package__).joinpath("ortcache.service").read_text("utf-8"))
    text = template.substitute(
        command=" ".join(map(_quoted, command)).replace("$", "$$"),
        environment="\n".join(f"Environment={_quoted(f'{k}={v}')}" for k, v in env.items()),
    )
    file = Path(host.config_home(), "systemd/user/ortcache.service")
    control = ["systemctl", "--user"]
    return Service(
        file,
        text,
        reload=[[*control, "daemon-reload"]],
        enable=[[*control, "enable", "--now", file.name]],
        disable=[[*control, "disable", "--now", file.name]],
    )


def launchd(command: list[str], env: dict[str, str]) -> Service:
    _refuse_characters(_NOT_IN_PLIST, [*command, *env.values()], "a launchd agent")
    agent = {
        "Label": LABEL,
        "ProgramArguments": command,
        "EnvironmentVariables": env,
        "RunAtLoad": True,
        # launchd throttles any other type of process, even while an app waits for it.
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
    """The user's Run key needs no privileges. It cannot set variables, so a script does that."""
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


def _refuse_characters(forbidden: re.Pattern[str], texts: list[str], file_kind: str) -> None:
    for text in texts:
        if found := forbidden.search(text):
            raise OrtcacheError(
                f"{file_kind} cannot hold the character {found[0]!a} in {text}",
                "use a path without it; any app starts the daemon even without the service",
            )


def _quoted(word: str) -> str:
    """Quote a word for a systemd unit, where % starts a specifier."""
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("%", "%%")):
        word = word.replace(special, escaped)
    return '"' + "".join(map(_visible, word)) + '"'


def _visible(char: str) -> str:
    return char if char.isprintable() else "".join(f"\\x{byte:02x}" for byte in char.encode())
