"""The report's figures, as SVG. They hold no text of the user's: the page names the colours."""

import io
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from tokenmill.report.measures import BUFFER_ROWS, LengthHistogram, MixtureHistory, OrderSample
from tokenmill.report.plan import RunPlan

COLOURS = ("#3b6fd4", "#e8923a", "#2fa58a", "#c4568f", "#8a6fd1", "#c2b032", "#4db3d9", "#d1574a")

_INK, _MUTED, _RULE, _PADDING = "#1f2733", "#667085", "#d5dae1", "#eceff3"
_MOST_SHAPES = 500  # more are drawn as pixels, or long rows would make the page huge
_PIECES = ("#3b6fd4", "#9db8ec")
_STYLE: dict[str, Any] = {
    "svg.hashsalt": "tokenmill",  # the same run gives the same file
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.06,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _MUTED,
    "axes.titlecolor": _INK,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "xtick.color": _RULE,
    "ytick.color": _RULE,
    "xtick.labelcolor": _MUTED,
    "ytick.labelcolor": _MUTED,
}


@contextmanager
def style() -> Iterator[None]:
    """Draw under this, so that the user's own matplotlib settings neither apply nor change."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def length_histogram(sources: Sequence[LengthHistogram], seq_len: int) -> str:
    figure, panels = _panels(2, height=2.7)
    used = np.flatnonzero(sum(source.documents for source in sources))
    low, high = used[0], used[-1] + 1
    edges = sources[0].edges[low : high + 1]
    for axes, what in zip(panels, ("documents", "tokens"), strict=True):
        _stack(axes, edges, np.array([getattr(source, what)[low:high] for source in sources]))
        axes.set(title=f"{what.capitalize()}, by the document's length", xlabel="tokens")
        axes.set_xscale("log")
        axes.set_xlim(min(edges[0], seq_len) / 2, max(edges[-1], seq_len) * 2)
        axes.margins(y=0.14)
        axes.set_ylim(bottom=0)
        axes.xaxis.set(major_locator=LogLocator(10, numticks=9), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(lambda length, _: _short(length) if length >= 1 else "")
        _count(axes.yaxis)
        axes.axvline(seq_len, color=_INK, linewidth=1, linestyle=(0, (3, 2)))
        where = axes.get_xaxis_transform()
        axes.text(seq_len, 1, " one row", color=_INK, va="top", transform=where)
    return _image(figure)


def packed_rows(packings: Mapping[str, list[list[int]]], seq_len: int) -> str:
    figure, panels = _panels(len(packings), height=2.5)
    for axes, (name, rows) in zip(panels, packings.items(), strict=True):
        axes.hlines(range(len(rows)), 0, seq_len, _PADDING, linewidth=4.2, capstyle="butt")
        for parity, shade in enumerate(_PIECES):
            pieces = [
                (number, end - width, end)
                for number, row in enumerate(rows)
                for width, end in list(zip(row, np.cumsum(row), strict=True))[parity::2]
            ]
            heights, starts, ends = np.reshape(pieces, (-1, 3)).T
            lines = axes.hlines(heights, starts, ends, shade, linewidth=4.2, capstyle="butt")
            lines.set_rasterized(len(pieces) > _MOST_SHAPES)
        title, has_options, _ = name.partition("(")
        axes.set(title=f"{title}(…)" if has_options else title, yticks=[])
        axes.set(xlim=(0, seq_len), ylim=(max(map(len, packings.values())), -1))
        axes.set_xticks([0, seq_len], ["0", f"{seq_len:,}"])
        axes.spines["left"].set_visible(False)
    return _image(figure)


def shuffle_quality(own: OrderSample, buffer: OrderSample, size: int) -> str:
    figure, panels = _panels(2, height=3.1)
    titles = "This run", f"A shuffle buffer of {BUFFER_ROWS:,} rows"
    for axes, title, mixing, shade in zip(
        panels, titles, (own, buffer), (COLOURS[0], _MUTED), strict=True
    ):
        dot = float(np.clip(130 / len(mixing.turns) ** 0.5, 2, 5))
        axes.plot(*mixing, ".", color=shade, markersize=dot, alpha=0.6, rasterized=True)
        axes.set(title=title, xlabel="turn in the epoch", ylabel="stored row")
        axes.set(xlim=(-size / 100, size), ylim=(-size / 100, size))
        measure = f"correlation {mixing.correlation:z.2f}"
        axes.set_title(measure, loc="right", color=_MUTED, fontsize=9)
        _count(axes.xaxis, axes.yaxis)
    return _image(figure)


def mixture_over_time(history: MixtureHistory) -> str:
    figure, (shares, epochs) = _panels(2, height=2.7)
    _stack(shares, history.steps, history.shares)
    shares.set(title="Share of the tokens", ylim=(0, 1))
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    for index, line in enumerate(history.epochs):
        epochs.plot(history.steps, line, color=colour(index), linewidth=2)
    epochs.set(title="Epochs of each source", ylim=(0, None))
    for axes in (shares, epochs):
        axes.set(xlabel="step", xlim=(0, history.steps[-1]))
        _count(axes.xaxis)
    return _image(figure)


def stages(plan: RunPlan) -> str:
    figure, (tokens, epochs) = _panels(2, height=1.2 + 0.5 * len(plan.stages))
    height = 0.8 / len(plan.sources)
    for row, stage in enumerate(plan.stages):
        left, whole = 0.0, stage.run.tokens if stage.run else 0
        for index, name in enumerate(plan.sources):
            if (source := stage.sources.get(name)) and source.run:
                share, scored = source.run.tokens / whole, source.targets / whole
                tokens.barh(row, share, left=left, color=colour(index), alpha=0.35)
                tokens.barh(row, scored, left=left, color=colour(index))
                place = row - 0.4 + height * (index + 0.5)
                epochs.barh(place, source.epochs or 0, height, color=colour(index))
                left += share
        size = f" {_short(float(f'{whole:.3g}'))}" if whole else " endless"
        tokens.text(1, row, size, color=_MUTED, va="center")
    tokens.set(title="Tokens of each stage; the pale part is not scored", xlim=(0, 1))
    tokens.xaxis.set_major_formatter(PercentFormatter(1))
    epochs.set(title="Epochs of each source in each stage")
    for axes in (tokens, epochs):
        numbers = range(len(plan.stages))
        axes.set_yticks(numbers, [f"stage {number + 1}" for number in numbers])
        axes.set_ylim(len(numbers) - 0.5, -0.5)
    return _image(figure)


def _panels(count: int, *, height: float) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(10, height))
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _stack(axes: Axes, edges: Any, layers: Any) -> None:
    for index, (top, layer) in enumerate(zip(layers.cumsum(axis=0), layers, strict=True)):
        axes.stairs(top, edges, baseline=top - layer, fill=True, color=colour(index), linewidth=0)


def _count(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda number, _: _short(number)))


def _short(number: float) -> str:
    power = min((len(f"{abs(number):.0f}") - 1) // 3, 4)
    return f"{number / 1000**power:g}{('', 'k', 'M', 'B', 'T')[power]}"


def _image(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
