"""The blocks that make up an HTML report, and the function that writes it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from thalweg._io import atomic_write
from thalweg._report._plots import Bars, Intervals, Lines


@dataclass(frozen=True)
class Facts:
    """Headline figures, each a name, a value and a remark."""

    entries: Sequence[tuple[str, str, str]]


@dataclass(frozen=True)
class Notes:
    """Sentences that the reader should not miss."""

    entries: Sequence[str]


@dataclass(frozen=True)
class Table:
    """A table of two columns: names and their values."""

    entries: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Card:
    """Labelled passages of text, shown with their line breaks."""

    entries: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Paragraph:
    """Some prose, with an optional link to a web page after it."""

    text: str
    link: str = ""


@dataclass(frozen=True)
class Badge:
    """A verdict in a grid. Its tone ("good", "bad", "open" or empty) sets its icon and colour."""

    text: str
    tone: str = ""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Grid:
    """A table with a header, shown as one card per row on a narrow screen.

    If ``folded`` is set, the table is collapsed behind that line of text.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str | Badge]]
    folded: str = ""


@dataclass(frozen=True)
class Code:
    """Source text, or a unified ``diff``. With ``beside`` it leaves room for a picture."""

    text: str
    diff: bool = False
    beside: bool = False


@dataclass(frozen=True)
class Picture:
    """The bytes of a PNG or a GIF, over a caption."""

    caption: str
    content: bytes

    def image(self) -> str:
        """Return the picture as a data URL."""
        kind = "gif" if self.content.startswith(b"GIF") else "png"
        return f"data:image/{kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Drawn:
    """A plot that is already rendered to a data URL."""

    title: str
    address: str

    def image(self) -> str:
        """Return the plot as a data URL."""
        return self.address


Plot = Lines | Bars | Intervals
Block = Facts | Notes | Table | Card | Paragraph | Grid | Code | Picture | Plot | Drawn


def drawn(blocks: Sequence[Block]) -> list[Block]:
    """Render the plots among the blocks once, for a page that will be written many times."""
    return [Drawn(b.title, b.image()) if isinstance(b, Plot) else b for b in blocks]


@dataclass(frozen=True)
class Section:
    """Blocks under a heading, which may be empty."""

    heading: str
    blocks: Sequence[Block]


def write_page(
    path: Path,
    title: str,
    lead: str,
    sections: Sequence[Section],
    *,
    tone: str = "",
    no_wider_than: Sequence[Path] = (),
) -> None:
    """Write one HTML file. ``lead`` is its verdict, and ``tone`` is "good", "bad" or empty.

    Users who cannot read the inputs in ``no_wider_than`` cannot read the file either.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    template = environment.get_template("page.html.jinja")
    page = template.render(title=title, lead=lead, tone=tone, sections=sections)
    with atomic_write(path, no_wider_than=no_wider_than) as file:
        file.write(page.encode(errors="backslashreplace"))
