"""Plots, for a page or a file. matplotlib is loaded on first use, and pyplot never."""

import base64
import contextlib
import io
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg._io import atomic_write
from thalweg._plaintext import printable
from thalweg.errors import InputError

# From Okabe and Ito's palette, which stays distinct under colour-blindness.
_BLUE, _SKY, _RED, _GREY = "#0072b2", "#56b4e9", "#d55e00", "#55616e"
# Groups also differ in dashes and markers, so that nothing rests on colour alone.
_COLOURS = (_BLUE, _RED, "#009e73", "#cc79a7", "#000000", "#e69f00", _SKY)
_DASHES, _MARKERS = ("-", "--", "-.", ":"), "os^vD"
_TONES = {"good": _BLUE, "bad": _RED}
_LONGEST_LABEL = 28
_WIDTH, _HEIGHT = 4.8, 3.2
_PICTURES = (".png", ".svg", ".pdf")
_LOOK: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "svg.hashsalt": "thalweg",
}


@dataclass(frozen=True)
class Series:
    """Points drawn as a ``line``, ``faint``, a ``scatter``, ``dots``, ``joined`` or ``points``.

    ``group`` decides colour, dashes and marker. ``band`` is a low and a high value at each point.
    """

    label: str
    x: Sequence[float]
    y: Sequence[float]
    style: str = "line"
    group: int = 0
    band: tuple[Sequence[float], Sequence[float]] | None = None

    @classmethod
    def averaged(
        cls, label: str, points: Sequence[Sequence[float]], most: int, style: str = "line"
    ) -> "Series":
        """Return (x, y) pairs as a series of at most ``most`` means of consecutive points."""
        ends = sorted({len(points) * part // most for part in range(most + 1)})
        runs = [points[start:end] for start, end in itertools.pairwise(ends)]
        x, y = ([statistics.fmean(p[axis] for p in run) for run in runs] for axis in (0, 1))
        return cls(label, x, y, style)

    def draw(self, axes: Any) -> Any:
        """Draw the series, and return its line."""
        colour, dashes, marker = (k[self.group % len(k)] for k in (_COLOURS, _DASHES, _MARKERS))
        styles: dict[str, dict[str, Any]] = {
            "line": {"color": colour, "linestyle": dashes, "linewidth": 2},
            "joined": {"color": colour, "linestyle": dashes, "marker": marker},
            "scatter": {"color": colour, "linestyle": "", "marker": marker},
            "dots": {"color": colour, "linestyle": "", "marker": ".", "ms": 3, "alpha": 0.6},
            "faint": {"color": _SKY, "linewidth": 0.8, "alpha": 0.7},
            "points": {"color": _RED, "linestyle": "", "marker": "D", "clip_on": False},
        }
        if self.band is not None:
            axes.fill_between(self.x, *self.band, color=colour, alpha=0.12, linewidth=0)
        return axes.plot(self.x, self.y, **styles[self.style])[0]


@dataclass(frozen=True)
class Lines:
    """A plot of several series that share an x axis."""

    title: str
    x_label: str
    series: Sequence[Series]
    log_x: bool = False

    def image(self) -> str:
        """Return the plot as a data URL."""
        with _axes(self.title, height=_HEIGHT) as axes:
            self.draw(axes)
            return _data_url(axes.figure)

    def draw(self, axes: Any) -> None:
        """Draw the series, and a legend of those that have a label."""
        drawn = [(one.draw(axes), one.label) for one in self.series]
        axes.set_xlabel(_short(self.x_label))
        if self.log_x:
            axes.set_xscale("log")
            # The usual labels are mathematical text, which is switched off.
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(_minor_labels(axes))
        else:
            whole = all(float(x).is_integer() for one in self.series for x in one.x)
            axes.locator_params(axis="x", integer=whole, nbins=6)
        axes.grid(axis="y", alpha=0.25)
        if [one.label for one in self.series] != [self.title]:
            lines, labels = zip(
                *[(line, _short(text)) for line, text in drawn if text], strict=True
            )
            across = max(1, min(4, 60 // (max(map(len, labels)) + 6)))
            place = {"loc": "outside lower center", "ncols": across, "columnspacing": 1}
            axes.figure.legend(lines, labels, frameon=False, fontsize=9, **place)


@dataclass(frozen=True)
class Intervals:
    """A plot of confidence intervals. Each span is (label, value, low, high, tone)."""

    title: str
    x_label: str
    spans: Sequence[tuple[str, float, float, float, str]]

    def image(self) -> str:
        """Return the plot as a data URL."""
        with _axes(self.title, height=max(2.0, 1.1 + 0.45 * len(self.spans))) as axes:
            axes.axvline(0, color="black", linewidth=0.8)
            for place, (_, value, low, high, tone) in enumerate(self.spans):
                colour = _TONES.get(tone, _GREY)
                axes.plot([low, high], [place] * 2, color=colour, linewidth=2, marker="|", ms=9)
                axes.plot(value, place, "o", color=colour, mfc=colour if tone in _TONES else "w")
            axes.set_yticks(range(len(self.spans)), [_short(span[0]) for span in self.spans])
            axes.set(xlabel=self.x_label, ylim=(len(self.spans) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=5)
            axes.tick_params(left=False)
            axes.spines["left"].set_visible(False)
            return _data_url(axes.figure)


@dataclass(frozen=True)
class Bars:
    """A horizontal bar chart of labelled amounts, from top to bottom."""

    title: str
    amounts: Sequence[tuple[str, float]]

    def image(self) -> str:
        """Return the plot as a data URL."""
        with _axes(self.title, height=0.5 + 0.5 * len(self.amounts)) as axes:
            labels, values = zip(*self.amounts, strict=True)
            axes.bar_label(axes.barh(labels, values, color=_BLUE), fmt="{:,.0f}", padding=3)
            axes.margins(x=0.2)
            axes.invert_yaxis()
            axes.set_xticks([])
            axes.spines["bottom"].set_visible(False)
            return _data_url(axes.figure)


def check_picture(path: Path) -> None:
    """Raise ``InputError`` if :func:`save_picture` cannot write a file with this extension."""
    if path.suffix.lower() not in _PICTURES:
        raise InputError(f"{path}: a picture's name must end in {', '.join(_PICTURES)}.")


def save_picture(path: Path, plots: Sequence[Lines]) -> None:
    """Write plots as one picture, two to a row."""
    rows = -(-len(plots) // 2)
    with _figure(2 * _WIDTH, rows * _HEIGHT) as figure, atomic_write(path) as file:
        for plot, panel in zip(plots, figure.subfigures(rows, 2).flat, strict=False):
            plot.draw(_titled(panel, plot.title))
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _short(label: str) -> str:
    # A control character would make the image invalid XML.
    label = printable(label)
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"


def _minor_labels(axes: Any) -> Callable[[float, int], str]:
    """Label the ticks at 2 and 5 too, on an axis with too few powers of ten to read it by."""
    low, high = axes.get_xlim()
    return lambda x, _: f"{x:g}" if high < 50 * low and f"{x:e}"[0] in "25" else ""


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator[Any]:
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _LOOK]):
        yield Figure(figsize=(width, height), layout="constrained")


def _titled(figure: Any, title: str) -> Any:
    figure.suptitle(printable(title), x=0.01, horizontalalignment="left")
    return figure.subplots()


@contextlib.contextmanager
def _axes(title: str, *, height: float) -> Iterator[Any]:
    with _figure(_WIDTH, height) as figure:
        yield _titled(figure, title)


def _data_url(figure: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
