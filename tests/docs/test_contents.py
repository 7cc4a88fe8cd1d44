"""The manual covers what the code has, says what the code says, and stays short."""

import ast
import re
import sys
from typing import get_args

import pytest

from benchmarks import publish, results
from ortcache._common import remedies
from ortcache._common.messages import MissKind
from ortcache.config import reading
from ortcache.daemon import methods
from tests.support.harness import ROOT, run
from tests.support.manual import FIRST_STEPS, PAGES, text_of

MISSES = "docs/troubleshooting/misses.md"
SOURCE = ("cli", "client", "compiler", "config", "daemon", "model", "native", "store", "workers")
# Four variables that one process of ortcache passes to another, and two C macros.
INTERNAL_NAMES = {"DAEMON_PYTHON", "MISSED", "REPORT", "SITES", "H", "VERSION"}
WORDS_PER_MINUTE = 220


def source_files(*suffixes):
    files = (file for folder in SOURCE for file in (ROOT / folder).rglob("*"))
    files = (file for file in files if "build" not in file.relative_to(ROOT).parts)
    return [file for file in files if file.suffix in suffixes]


def string_literals(file):
    """Return the text of a source file's strings, without its comments and docstrings."""
    if file.suffix == ".c":
        return re.findall(r'"(.*)"', file.read_text("utf-8"))
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]


def quoted_messages():
    """Yield the messages in the first column of each table that has the heading "Message"."""
    for table in re.findall(r"^\| Message \|.*?\n\n", text_of(MISSES), re.M | re.S):
        for cell in re.findall(r"^\| (`.*?`) \|", table, re.M):
            yield from re.findall(r"`(.+?)`", cell)


def anchors(text):
    found = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.S), re.M)
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in found]


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target.read_text("utf-8")), (file, anchor)


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {"README.md"} <= set(re.findall(r"\]\(([^)#]*)", text_of("README.md")))


def test_the_pages_that_the_code_names_exist():
    texts = (file.read_text("utf-8") for file in source_files(".py", ".c", ".h"))
    named = {page for text in texts for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and named <= set(PAGES)


@pytest.mark.parametrize("kind", get_args(MissKind))
def test_each_kind_of_miss_has_an_entry(kind):
    (section,) = re.findall(rf"^### `{kind}`\n(.*?)^##", text_of(MISSES), re.M | re.S)
    assert re.search(r"^\| `.+` \| .+ \|$", section, re.M)


def test_each_reason_that_has_a_remedy_has_an_entry():
    messages = "\n".join(quoted_messages())
    assert [phrase for phrase in remedies.REMEDIES if phrase not in messages] == []


def test_the_quoted_messages_are_those_of_the_code():
    # remedies.py only looks for phrases, and prints none of them.
    files = [file for file in source_files(".py", ".c") if file.name != "remedies.py"]
    strings = [*remedies.ORT_MESSAGES, *(one for file in files for one in string_literals(file))]
    code = "\n".join(strings)
    # The code joins a message from several strings at these places.
    joints = r"…|(?<=it is being )built|(?<=, because )|(?=, so apps load)"
    parts = {part for message in quoted_messages() for part in re.split(joints, message)}
    assert sorted(part for part in parts if part.strip(" :") not in code) == []


def test_the_generated_parts_are_current():
    run(sys.executable, ROOT / "scripts/write-reference.py", "--check")
    assert publish.PAGE.read_text("utf-8") == publish.page(results.load()), "run `make docs`"


def test_every_setting_variable_and_method_is_documented():
    settings = text_of("docs/reference/settings.md")
    for name, _, _ in reading.origins("/absent.toml"):
        table, key = name.split(".")
        assert re.search(rf"^\[{table}\]\n(.+\n)*?(# )?{key} = ", settings, re.M), name

    texts = (file.read_text("utf-8") for file in source_files(".py", ".c", ".h"))
    variables = {name for text in texts for name in re.findall(r"ORTCACHE_([A-Z_]+)", text)}
    assert variables - INTERNAL_NAMES == set(re.findall(r"^\| `ORTCACHE_(\w+)`", settings, re.M))

    first_cells = re.findall(r"^\| (.*?) \|", text_of("docs/reference/protocol.md"), re.M)
    assert set(methods.NAMES) <= set(re.findall(r"`(\w+)`", " ".join(first_cells)))


@pytest.mark.parametrize("guide", [page for page in PAGES if "/guides/" in page])
def test_the_first_steps_and_a_guide_take_ten_minutes_to_read(guide):
    text = re.sub(r"\]\(.*?\)", "", " ".join(map(text_of, [*FIRST_STEPS, guide])))
    words = [word for word in text.split() if re.search(r"\w", word)]
    assert len(words) <= 10 * WORDS_PER_MINUTE
