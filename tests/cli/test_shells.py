import os

import pytest

from ortcache._common.protocol import OrtcacheError
from ortcache.cli.shells import SETTERS
from tests.support import systems
from tests.support.harness import ORTCACHE, cli, cli_json, run


@pytest.mark.parametrize(
    ("shell", "value", "line"),
    [
        ("sh", "it's", "export A='it'\"'\"'s'"),
        ("sh", "", "export A=''"),
        ("sh", "a\x1bb", "export A=a\"$(printf '\\033')\"b"),
        ("fish", "it's\\", "set -gx A 'it\\'s\\\\'"),
        ("cmd", "C:\\a b&c", 'set "A=C:\\a b&c"'),
        ("cmd", "é\u3000^", 'set "A=é\u3000^"'),
        ("powershell", 'C:\\$a `"', '$env:A = "C:\\`$a ```""'),
        ("powershell", "é😀", '$env:A = "$([char]0x00e9)$([char]0xd83d)$([char]0xde00)"'),
        ("powershell", "\n”", '$env:A = "$([char]0x000a)$([char]0x201d)"'),
    ],
)
def test_setting_a_variable(shell, value, line):
    assert SETTERS[shell]("A", value) == line


@pytest.mark.parametrize("char", '"%\r\n\x1a\x1b\x9b\u202e\udcff', ids=ascii)
def test_cmd_refuses_what_it_cannot_quote(char):
    with pytest.raises(OrtcacheError, match="cmd cannot set A"):
        SETTERS["cmd"]("A", f"a{char}&b")


def test_a_refusal_prints_no_partial_script():
    done = cli("env", "--shell", "cmd", code=1, env={"ORTCACHE_BYTES": "%PATH%"})
    assert (done.stdout, "--shell powershell" in done.stderr) == ("", True)


@systems.shell
def test_sh_gets_every_byte_back():
    value = os.fsdecode(bytes(range(1, 256)) + "$(false) \u202e é\n\x1b\n".encode())
    env = {"PYTHONPATH": value}
    assert cli("env", env=env).stdout.replace("\n", "").isprintable()
    script = 'eval "$("$0" env)"; printf %s "$PYTHONPATH" | od -An -v -tx1'
    found = bytes.fromhex(run("sh", "-c", script, ORTCACHE, env=env).stdout)
    assert found.partition(b":")[2] == os.fsencode(value)


@pytest.mark.parametrize("own", [{}, {"PYTHONPATH": "/mine", "ORTCACHE_BYTES": "0"}])
@systems.shell
def test_unset_restores_the_environment(own):
    script = 'env | sort; echo ====; eval "$("$0" env)"; eval "$("$0" env --unset)"; env | sort'
    before, after = run("sh", "-c", script, ORTCACHE, env=own).stdout.split("====\n")
    assert after == before
    assert cli_json("env", "--unset", env=own) == {}


def test_the_shell_may_be_in_any_letter_case():
    assert cli("env", "--shell", "PowerShell").stdout.startswith("$env:")
    said = cli("env", "--shell", "csh", code=2, env={"COLUMNS": "200"}).stderr
    assert "choose from sh, powershell, cmd" in said
