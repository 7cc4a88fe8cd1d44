"""What the benchmarks have found. It is printed as they run, and saved in ``results.json``.

A benchmark calls the functions below, which add to the current section. ``publish`` turns the saved
sections into the manual's page and the README's chart, so that no figure is copied by hand.
"""

from pathlib import Path

import msgspec

FILE = Path(__file__).with_name("results.json")


class Figure(msgspec.Struct, omit_defaults=True):
    name: str
    value: str
    target: str = ""
    is_missed: bool = False


class Section(msgspec.Struct, omit_defaults=True):
    machine: str = ""
    # The first row of each table is its heading.
    tables: list[list[list[str]]] = []
    figures: list[Figure] = []
    # For the chart: by label, the seconds without and with ortcache.
    bars: dict[str, tuple[float, float]] = {}


current = Section()


def begin(machine: str) -> Section:
    global current
    current = Section(machine)
    return current


def table(*heading: str) -> None:
    current.tables.append([])
    row(*heading)


def row(*cells: object) -> None:
    current.tables[-1].append(texts := list(map(str, cells)))
    print("| " + " | ".join(texts) + " |", flush=True)


def bar(label: str, plain: float, cached: float) -> None:
    current.bars[label] = (round(plain, 4), round(cached, 4))


def figure(name: str, measured: float, unit: str = "") -> None:
    """Record a figure that has no target."""
    _add(Figure(name, _number(measured) + unit))


def target(
    name: str,
    measured: float,
    unit: str = "",
    *,
    most: float | None = None,
    least: float | None = None,
) -> None:
    """Record a figure, and whether it meets its one bound."""
    assert (most is None) != (least is None)
    if most is None:
        bound, is_met = f"at least {least:g}{unit}", measured >= least
    else:
        bound, is_met = f"at most {most:g}{unit}", measured <= most
    _add(Figure(name, _number(measured) + unit, bound, is_missed=not is_met))


def load() -> dict[str, Section]:
    return msgspec.json.decode(FILE.read_bytes(), type=dict[str, Section])


def save(name: str, section: Section) -> None:
    """Replace one section, and keep the others."""
    FILE.write_bytes(msgspec.json.format(msgspec.json.encode(load() | {name: section})) + b"\n")


def _add(found: Figure) -> None:
    current.figures.append(found)
    verdict = "MISSED" if found.is_missed else "met" if found.target else ""
    print(f"{verdict:6} {found.name}: {found.value}  {found.target}".rstrip(), flush=True)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
