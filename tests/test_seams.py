"""The rules of the architecture that are about calls, which import-linter does not see."""

import ast
import re

import pytest

from ortcache._common import remedies
from tests.support.harness import ROOT

SOURCE = [
    file
    for folder in (
        "cli",
        "client",
        "compiler",
        "config",
        "daemon",
        "host",
        "model",
        "store",
        "workers",
    )
    for file in sorted((ROOT / folder).rglob("*.py"))
    if "build" not in file.relative_to(ROOT).parts[:-1]
]
RULES = {
    "what differs by system is behind host": (
        r"sys\.platform|AF_UNIX|os\.(uname|get\w?uid|fork|setsid|kill|exec|\w+priority|sched_|pread"
        r"|fsync|sysconf|register_at_fork|posix_spawn|O_NONBLOCK|open\()|st_(ctime|uid|blocks)",
        # The last two also run where ortcache cannot be imported.
        ("client/_host/", "host/", "client/bootstrap/hook.py", "client/_common/log.py"),
    ),
    "one module changes the index": (
        r"index\.(\w+\.(put|drop|dirty|rows\[)|count\(|record\()",
        ("daemon/state.py",),
    ),
    "one module changes the rest of the daemon's state": (
        r"memory\.\w+(\[.*\])?( [+|-]?= |\.(add|discard|pop|update|setdefault|clear)\()",
        ("daemon/state.py",),
    ),
    "only the pure decisions make a miss": (
        r"\bMiss\(",
        # The client has a class of its own by that name.
        ("client/", *(f"daemon/{n}.py" for n in ("answers", "policy", "benefit", "waiting"))),
    ),
    "one function decides": (r"\bStep\(", ("daemon/policy.py",)),
}


@pytest.mark.parametrize("rule", RULES)
def test_that(rule):
    pattern, places = RULES[rule]
    found = {
        f.relative_to(ROOT).as_posix() for f in SOURCE if re.search(pattern, f.read_text("utf-8"))
    }
    assert found
    assert [name for name in found if not name.startswith(places)] == []


def test_each_remedy_is_for_a_reason_that_exists():
    texts = [file.read_text("utf-8") for file in (ROOT / "native").glob("*.c")]
    for file in (one for one in SOURCE if one.name != "remedies.py"):
        nodes = ast.walk(ast.parse(file.read_bytes()))
        texts += (str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert [phrase for phrase in remedies.REMEDIES if phrase not in "\n".join(texts)] == []
