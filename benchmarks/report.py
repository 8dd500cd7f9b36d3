"""Samples as Markdown tables, and as one chart."""

import statistics
from typing import NamedTuple

from benchmarks.servers import OURS

_UNITS = {"µs": 1e6, "ms": 1e3, "s": 1, "B": 1, "/s": 1}


class Figure(NamedTuple):
    title: str
    unit: str
    target: float
    """How many times better than the best peer ours should be."""
    peers: tuple[str, ...] = ()
    """Those that the target is against, if not all."""


def show(samples, unit):
    """The median, and half the distance between the quartiles."""
    median = statistics.median(samples)
    scaled = median * _UNITS[unit]
    text = f"{scaled:,.0f}" if scaled >= 100 else f"{scaled:.3g}"
    if len(samples) < 3 or not median:
        return f"{text} {unit}"
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{text} {unit} ±{(high - low) / 2 / median:.0%}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"


def verdict(met):
    return "met" if met else "**missed**"


def comparison(figures, results):
    """`results` holds samples by system and figure."""
    rows = []
    for key, figure in figures.items():
        samples = {system: found[key] for system, found in results.items() if key in found}
        medians = {system: statistics.median(each) for system, each in samples.items()}
        gains = {
            peer: medians[OURS] / value if figure.unit == "/s" else value / medians[OURS]
            for peer, value in medians.items()
            if peer != OURS and (peer in figure.peers or not figure.peers)
        }
        best = min(gains, key=gains.get)
        cells = [show(samples[system], figure.unit) if system in samples else "" for system in results]
        outcome = f"{figure.target:g}x, {verdict(gains[best] >= figure.target)}"
        rows.append([figure.title, *cells, f"{gains[best]:,.1f}x {best}", outcome])
    return table(["Work", *results, "Ratio", "Target"], rows)


def chart(figures, results, path):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "stable"})
    picture, panels = pyplot.subplots((len(figures) + 2) // 3, 3, figsize=(12, 6.5), layout="constrained")
    for panel, (key, figure) in zip(panels.flat, figures.items(), strict=False):
        samples = {system: found[key] for system, found in results.items() if key in found}
        medians = [statistics.median(each) for each in samples.values()]
        # One slow peer would flatten every other bar; its label still has its figure.
        limit = min(max(medians), 12 * sorted(medians)[1])
        colours = ["#2a5cc9" if system == OURS else "#b4bac4" for system in samples]
        bars = panel.barh(list(samples), [min(value, limit) for value in medians], color=colours)
        labels = [f"{'… ' * (value > limit)}{show([value], figure.unit)}" for value in medians]
        panel.bar_label(bars, labels, padding=3)
        panel.set_title(
            f"{figure.title}\n({'more' if figure.unit == '/s' else 'less'} is better)", loc="left", size=9
        )
        panel.set(xlim=(0, limit * 1.45), xticks=[])
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    picture.savefig(path, metadata={"Date": None, "Creator": None})
