"""Installing and removing the daemon's user service, which ``config/service.py`` describes.

The user may have edited the service file or linked it into their dotfiles. So it is replaced in one
step, through its link and with its mode, and it is put back if the new one cannot be enabled.
"""

import os
import stat
from pathlib import Path

from ortcache import host
from ortcache._common.protocol import OrtcacheError
from ortcache.cli import control
from ortcache.cli.output import say
from ortcache.config import service
from ortcache.store.paths import write_atomically

_NEW_FILE_MODE = 0o644


def install(enable: bool) -> None:
    unit = service.for_this_host()
    target = Path(os.path.realpath(unit.file))
    # systemd masks a unit with a link to /dev/null.
    if os.path.lexists(target) and not target.is_file():
        raise OrtcacheError(f"{unit.file} is not a regular file", "remove or unmask it first")
    old, new = target.read_bytes() if target.exists() else None, unit.text.encode()
    _replace(target, new)
    is_restorable = old is not None and old != new
    try:
        problem = _enable(unit) if enable else None
        if problem and is_restorable:
            raise OrtcacheError(
                f"the service cannot be enabled, so {unit.file} stays as it was: {problem}",
                "run `ortcache daemon uninstall` first, or add --no-enable to only write the file",
            )
    except BaseException:
        if old is not None and is_restorable:
            _replace(target, old)
            service.carry_out(unit.reload)
        raise
    say(f"wrote {unit.file}")
    # As in a container or over ssh, where the user's service manager may not be running yet.
    if problem:
        say(("not enabled: ", "yellow"), problem)
        say(f"once you are logged in, run `{' '.join(map(host.quoted, unit.enable[-1]))}`")
    elif enable:
        say("the service is enabled and running")


def uninstall() -> None:
    unit = service.for_removal()
    if not os.path.lexists(unit.file):
        say("the service is not installed")
        return
    if problem := service.carry_out(unit.disable):
        say(("not stopped: ", "yellow"), problem)
    if not unit.is_supervised:
        control.stop()
    unit.file.unlink(missing_ok=True)  # systemctl itself removes a unit that is a link
    say(f"removed {unit.file}")


def _enable(unit: service.Service) -> str | None:
    """Return the service manager's complaint, if it has one."""
    control.stop()  # a running daemon would keep the service's own from starting
    return service.carry_out([*unit.reload, *unit.enable])


def _replace(file: Path, data: bytes) -> None:
    mode = stat.S_IMODE(file.stat().st_mode) if file.exists() else _NEW_FILE_MODE
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, data)
    except OSError as error:
        raise OrtcacheError(f"{file} cannot be written: {error.strerror}") from error
    file.chmod(mode)
