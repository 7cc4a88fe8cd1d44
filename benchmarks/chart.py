"""Draws the README's chart: plain against cached, for creating a session and for whole programs."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Section

# The background is transparent, so each colour must show on both a white and a black page.
TEXT, PLAIN, CACHED = "#777e87", "#a3a9b1", "#2f81f7"
# In rows: the height of a bar, and how far it is from the middle of its row.
BAR, OFFSET = 0.3, 0.2
STYLE = {
    "font.size": 11,
    "text.color": TEXT,
    "xtick.color": TEXT,
    "ytick.color": TEXT,
    "axes.edgecolor": TEXT,
    # With a fixed salt, the same results give the same file.
    "svg.hashsalt": "ortcache",
}


def draw(sections: dict[str, Section], file: Path) -> None:
    sessions = {
        f"{model}, {provider}": seconds
        for provider, name in (("CPU", "loading"), ("OpenVINO", "openvino"))
        for model, seconds in sections[name].bars.items()
    }
    programs = sections["commands"].bars
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 4.8), layout="constrained")
        left, right = figure.subplots(1, 2, sharex=True)
        _panel(left, "Creating a session", sessions)
        _panel(right, "Whole programs, on the CPU", programs)
        # Leave room for the labels, which are longer on the cached bars.
        bars = (sessions | programs).values()
        left.set_xlim(0, max(max(1.25 * plain, 1.7 * cached) for plain, cached in bars))
        legend = left.get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(file, transparent=True, metadata={"Date": None})


def _panel(axes: Axes, title: str, bars: dict[str, tuple[float, float]]) -> None:
    plain, cached = zip(*bars.values(), strict=True)
    rows = range(len(bars))
    above = axes.barh([row - OFFSET for row in rows], plain, BAR, color=PLAIN, label="plain")
    below = axes.barh([row + OFFSET for row in rows], cached, BAR, color=CACHED, label="ortcache")
    changes = [f"{after:.2f} s ({after / before - 1:+.0%})" for before, after in bars.values()]
    axes.bar_label(above, [f"{seconds:.2f} s" for seconds in plain], padding=4, fontsize=10)
    axes.bar_label(below, changes, padding=4, fontsize=10, color=CACHED, fontweight="bold")
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_yticks(rows, list(bars))
    axes.set_xticks([])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
