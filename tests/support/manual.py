"""Reading the manual's pages, and running their examples as a reader would.

An example shows some lines of its output. They must appear in that order, and `...` stands for
any text.
"""

import re

from tests.support.harness import ROOT, run

PAGES = ["README.md", "CONTRIBUTING.md"]
PAGES += sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))
# These pages assume that ortcache is not installed yet.
FIRST_STEPS = ["README.md", "docs/getting-started.md"]
_END_OF_BLOCK = "--- end of a block ---"


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.M | re.S)


def check_output(output, shown):
    assert any(line.strip(". ") for line in shown), "an example must show some of its output"
    lines = iter(output.splitlines())  # each search goes on where the last one ended
    for wanted in shown:
        pattern = ".*".join(map(re.escape, wanted.split("...")))
        assert any(re.fullmatch(pattern, line) for line in lines), f"{wanted}\nis not in\n{output}"


def run_console_blocks(page, **how):
    """Type all of a page's commands into one shell, and check what each block shows."""
    script = ["exec 2>&1", "set -o pipefail"]
    for block in blocks(page, "console"):
        script += [*re.findall(r"^\$ (.*)", block, re.M), f"echo '{_END_OF_BLOCK}'"]
    *outputs, _ = run("bash", "-ec", "\n".join(script), **how).stdout.split(_END_OF_BLOCK)
    for block, output in zip(blocks(page, "console"), outputs, strict=True):
        check_output(output, re.findall(r"^(?!\$ )(.+)", block, re.M))
