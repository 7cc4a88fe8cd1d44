"""The commands that set and unset a variable in each shell, for `ortcache env`.

A value may be any path. The shell must get it back exactly, and no command may contain a control
character that a terminal would act on, since people also run `ortcache env` just to read it.
"""

import itertools
import os
import re
import shlex
import unicodedata

from ortcache._common.protocol import OrtcacheError


def sh_word(text: str) -> str:
    """Quote a text for a POSIX shell. Unprintable characters are produced by printf.

    dash has no ``$'...'``. A newline stays as it is, since ``$(...)`` would drop it.
    """
    parts = []
    for is_plain, run in itertools.groupby(text, lambda char: char.isprintable() or char == "\n"):
        chars = "".join(run)
        if is_plain:
            parts.append(shlex.quote(chars))
        else:
            octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(chars))
            parts.append(f"\"$(printf '{octal}')\"")
    return "".join(parts) or "''"


def _sh(name: str, value: str) -> str:
    return f"export {name}={sh_word(value)}"


def _powershell(name: str, value: str) -> str:
    """The command is ASCII, since PowerShell may read a pipe in another code page than we write."""

    def escaped(found: re.Match[str]) -> str:
        units = found[0].encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        return "".join(f"$([char]0x{unit})" for unit in units)

    text = re.sub("[^ -~]", escaped, re.sub('[`$"]', r"`\g<0>", value))
    return f'$env:{name} = "{text}"'


def _cmd(name: str, value: str) -> str:
    """cmd has no escape for " or a control character, and none for % that works everywhere."""
    for char in value:
        is_visible = char.isprintable() or unicodedata.category(char) == "Zs"
        if char in '"%' or not is_visible:
            raise OrtcacheError(
                f"cmd cannot set {name}, since its value contains {char!r}: {value}",
                "use --shell powershell, or `ortcache run -- COMMAND`",
            )
    return f'set "{name}={value}"'


def _fish(name: str, value: str) -> str:
    """Outside quotes, fish takes a byte as ``\\X`` and two digits."""
    parts = []
    for is_plain, run in itertools.groupby(value, str.isprintable):
        chars = "".join(run)
        if is_plain:
            parts.append("'" + re.sub(r"['\\]", r"\\\g<0>", chars) + "'")
        else:
            parts += (f"\\X{byte:02x}" for byte in os.fsencode(chars))
    word = "".join(parts) or "''"
    return f"set -gx {name} {word}"


SETTERS = {"sh": _sh, "powershell": _powershell, "cmd": _cmd, "fish": _fish}
_UNSETTERS = {
    "sh": "unset {}",
    "powershell": "$env:{} = $null",
    "cmd": 'set "{}="',
    "fish": "set -e -g {}",
}


def command(shell: str, name: str, value: str | None) -> str:
    """Return the command that sets the variable, or unsets it if the value is None."""
    return _UNSETTERS[shell].format(name) if value is None else SETTERS[shell](name, value)
