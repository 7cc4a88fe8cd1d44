"""Writes the manual's page of benchmarks, and the README's chart, from the saved results."""

import ast
from collections import Counter
from pathlib import Path

from benchmarks import SUITES, results
from benchmarks.results import Section

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "reference/benchmarks.md"
INTRODUCTION = """# Benchmarks

<!-- `make bench` writes this page. Its text is the docstrings of the modules in benchmarks/. -->

`make bench` measures all of this in up to two hours, and `make bench ARGS=loading` one section.
The variants alternate within one run, with a warm page cache unless stated. Each time is a
median, and a speed-up over several models is their geometric mean. Speed-ups are against a plain
session. Targets that were missed are marked.

The machine is {machine}.
On a shared virtual machine, times vary up to twofold from run to run, so do not compare them across
sections. Ratios vary less, but still by up to a quarter.

| Model | From Hugging Face | MB |
|---|---|---|
| MiniLM | `Xenova/all-MiniLM-L6-v2` | 90 |
| Piper | `rhasspy/piper-voices`, `en_US-ljspeech-medium` | 64 |
| Whisper | `Xenova/whisper-tiny`, `decoder_model_merged` | 119 |
| Kokoro | `onnx-community/Kokoro-82M-v1.0-ONNX` | 326 |"""


def page(sections: dict[str, Section]) -> str:
    ((machine, _),) = Counter(one.machine for one in sections.values()).most_common(1)
    parts = [INTRODUCTION.format(machine=machine)]
    for name, title in SUITES.items():
        if not (section := sections.get(name)):
            continue
        parts += [f"## {title}", f"{_description(name)} (`ARGS={name}`)"]
        if section.machine != machine:
            parts.append(f"This section was measured on {section.machine}.")
        parts += map(_table, section.tables)
        if section.figures:
            rows = [
                [one.name, one.value, one.target + (": **missed**" if one.is_missed else "")]
                for one in section.figures
            ]
            parts.append(_table([["Figure", "Measured", "Target"], *rows]))
    return "\n\n".join(parts) + "\n"


def _description(name: str) -> str:
    """Return a benchmark's docstring. It is not imported, since some modules need Linux."""
    docstring = ast.get_docstring(ast.parse(Path(__file__).with_name(f"{name}.py").read_bytes()))
    assert docstring, name
    return docstring


def _table(rows: list[list[str]]) -> str:
    heading, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


def main() -> None:
    from benchmarks import chart  # the tests use this module without matplotlib

    sections = results.load()
    PAGE.write_text(page(sections), "utf-8")
    chart.draw(sections, DOCS / "speed.svg")


if __name__ == "__main__":
    main()
