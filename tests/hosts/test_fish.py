"""`env` in the fish shell."""

import os

from tests.support.harness import ORTCACHE, run, tool


def test_fish_gets_every_byte_back_and_can_undo_it():
    value = os.fsdecode(bytes(range(1, 256)) + "(false) \u202e é".encode())
    show = "printenv PYTHONPATH | od -An -v -tx1; echo -"
    script = f"""$argv[1] env --shell fish | source; {show}
$argv[1] env --shell fish --unset | source; {show}"""
    env = {"PYTHONPATH": value, "LC_ALL": "C.UTF-8"}
    said = run(tool("fish", "fish"), "--no-config", "-c", script, ORTCACHE, env=env).stdout
    on, off, _ = map(bytes.fromhex, said.split("-"))
    assert on.partition(b":")[2] == off == os.fsencode(value + "\n")
