"""How an edge list is written: its separator, its header and its columns, from its first rows."""

import re
from collections import Counter
from dataclasses import dataclass

from thalweg._io import Source, any_number, column_name, is_identifier, unpacked_suffix
from thalweg.sparsify._files._format import Options
from thalweg.sparsify._files._rows import BLANKS, split

_SAMPLE_LINES, _SAMPLE_BYTES, _BAD_LINES = 300, 2**20, 10
_SEPARATORS = ("\t", ";", ",", "|", BLANKS)
_NOUN = r"(node|vertex|user|item)?(id|label|name)?"
_ROLES = [
    re.compile(
        rf"{_NOUN}(source|src|from|start|origin){_NOUN}|(node|vertex|id|user|item|v|n)[1a]|[ui]"
    ),
    re.compile(
        rf"{_NOUN}(target|tgt|dst|dest|destination|to|end){_NOUN}|(node|vertex|id|user|item|v|n)[2b]|[vj]"
    ),
    re.compile(r"(edge)?(weights?|wt|w|value|count|similarity|strength|score|frequency|freq)"),
]
_WEIGHT = re.compile(r"(edge)?(weights?|wt|w)")
_TIME = re.compile(
    r"(unix|epoch|event|start|end)?time(ms|s)?|.*(timestamp|datetime).*|(start|end|event)?date"
    r"|(cre|upd)ated(at|on|utc)?|ts?|year|month|day|epoch"
)
# From 1995 to 2040, in seconds.
_UNIX_TIMES = (7.9e8, 2.2e9)
_INTEGER = re.compile(r"[+-]?\d+")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """How an edge list is written.

    Attributes:
        separator: What stands between cells.
        skip: The lines above the first edge.
        header: The names of the columns, if it has any.
        columns: Where the two labels are, and then the weight if there is one.
        width: The most cells in a row.
        usual_width: The number that most rows have.
    """

    separator: str
    skip: int
    header: list[str] | None
    columns: tuple[int, ...]
    width: int
    usual_width: int


def _is_number(cell: str) -> bool:
    """Whether a cell is a number or stands for a missing one, under either decimal mark."""
    return any_number(cell) is not None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", column_name(name))


def _roles(cells: list[str]) -> list[int | None]:
    """Return the first cell that is named like a source, like a target, and like a weight."""
    names = [_plain(cell) for cell in cells]
    return [next((i for i, n in enumerate(names) if role.fullmatch(n)), None) for role in _ROLES]


def names_ends(cells: list[str]) -> bool:
    """Whether a row has the names of both ends of an edge."""
    return None not in _roles(cells)[:2]


def _sample(source: Source) -> str:
    lines, size, rows = [], 0, 0
    for line in source.lines():
        lines.append(line.rstrip("\n") + "\n")
        size, rows = size + len(line), rows + (line.strip()[:1] not in "#%")
        if rows == _SAMPLE_LINES or (size > _SAMPLE_BYTES and rows > 1):
            break
    return "".join(lines) or "\n"


def _rows_under(source: Source, sample: str, separator: str) -> tuple[list[Row], list[Row]]:
    """Return the sample's rows and its comments, without any line whose quotes do not fit."""
    found: tuple[list[Row], list[Row]] = [], []
    line = 1
    for _ in range(_BAD_LINES):
        rows, after, whole = split(source, sample, separator, line)
        for i, marked in enumerate(rows.marked.tolist()):
            found[marked].append((int(rows.lines[i]), rows.row(i)))
        sample, line = "" if whole else sample.split("\n", after - line + 1)[-1], after + 1
        if not sample:
            break
    return found


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _choose_separator(tables: dict[str, list[Row]]) -> str:
    def merit(separator: str) -> tuple[bool, bool, int]:
        rows = [cells for _, cells in tables[separator]]
        most = max(map(len, tables.values())) / 2
        # "a b 1,5" splits at its comma too, but only blanks find a weight.
        # "a, b, 1" is the reverse.
        clean = [
            c for c in rows if len(c) > 1 and not any(x[-1:] in (",", ";", "|") for x in c[:-1])
        ]
        weighted = [c for c in clean if any(x and _is_number(x) for x in c[2:])]
        mixed = sum(separator == BLANKS and "," in "".join(cells[:2]) for cells in clean)
        fits = len(clean) - mixed >= most and bool(clean)
        named = any(names_ends(cells) for cells in rows[:10])
        return fits and named, fits and len(weighted) >= max(most, len(clean) - 3), fits

    # Among equals the first wins. Where none fits most rows, the reader names the lines that fail.
    best = max(tables, key=merit)
    if any(merit(best)):
        return best
    return max(tables, key=lambda each: sum(len(cells) > 1 for _, cells in tables[each]))


def _could_be_edge(cells: list[str], below: list[list[str]], width: int) -> bool:
    """Whether a row near the top belongs with those below it, and is no title or header."""
    labels = {cell for row in below for cell in row[:2]}
    if _is_number(cells[0] or "x") or labels & {cell for cell in cells[:2] if cell}:
        return True
    if len(cells) < 2 or names_ends(cells):
        return False
    if len(below) > 1 and all(map(_INTEGER.fullmatch, labels)):
        return any(map(_is_number, cells[1:3]))
    weighted = any(len(row) > 2 and _is_number(row[2]) for row in below)
    if len(cells) > 2 and not _is_number(cells[2]):
        return not weighted and len(cells) == width
    return True


def _find_header(rows: list[Row], wanted: bool | None) -> tuple[int, list[str] | None]:
    """Return how many rows stand above the first edge, and the header among them."""
    cells, width = [row for _, row in rows], _usual_width(rows)
    if wanted is False:
        return 0, None
    for i, row in enumerate(cells[:20]):
        source, target, _ = _roles(row)
        if source is not None and target is not None:
            below = {cell for other in cells[i + 1 :] if other != row for cell in other}
            used = {row[source], row[target]} & below or any(map(_is_number, filter(None, row)))
            # Single letters are labels as often as names, so they count only at the very top.
            short = len(row[source]) == 1 and i and len(cells[i - 1]) == len(row)
            if not used and not short:
                return i + 1, row
    if (
        len(cells[0]) == 2
        and _roles(cells[0])[2] == 1
        and len(cells[0][1]) > 2
        and 0 in _roles(cells[0])
    ):
        # Such as "source, weight": a header that lacks a column, and not an edge.
        return 1, cells[0]
    if wanted:
        first = next(i for i, row in enumerate(cells) if len(row) >= width)
        return first + 1, cells[first]
    above = 0
    while above < len(cells) - 1:
        later = cells[above + 1 :]
        # The next few rows may be more of the title, which would hide what the edges look like.
        views = (later, later[min(5, len(later) // 2) :])
        if _could_be_edge(cells[above], views[0], width) and (
            len(cells[above]) == width or _could_be_edge(cells[above], views[1], width)
        ):
            break
        above += 1
    return above, cells[above - 1] if above and len(cells[above - 1]) == width else None


def _named_columns(source: Source, given: list[str], header: list[str] | None) -> tuple[int, ...]:
    names, columns = [column_name(cell) for cell in header or []], []
    for name in map(column_name, given):
        if name not in names and not (name.isdecimal() and 0 < int(name[:9]) < 2**20):
            has = f"It has {', '.join(names)}" if names else "It has no header: count from 1"
            raise source.error(None, f"has no column {name!r}. {has}.")
        columns.append(names.index(name) if name in names else int(name) - 1)
    if len(set(columns)) < len(columns):
        raise source.error(None, "--columns names one column twice.")
    return tuple(columns)


def _are_unix_times(cells: list[str]) -> bool:
    """Whether all are seconds since 1970, or thousandths or millionths of them."""
    values = [any_number(cell) or 0.0 for cell in cells]
    # Capacities such as 1,000,000,000 are round.
    return any(value % 100 for value in values) and any(
        all(_UNIX_TIMES[0] < value / unit < _UNIX_TIMES[1] for value in values)
        for unit in (1, 1e3, 1e6, 1e9)
    )


def _guess_columns(
    source: Source, line: int, header: list[str] | None, rows: list[Row]
) -> tuple[int, ...]:
    def column(place: int) -> list[str]:
        return [cells[place] for _, cells in rows if place < len(cells) and cells[place]]

    ask = "Pass --columns with the two labels and any weight, by name or from 1, such as 1,2,3."
    if header is None:
        if (width := _usual_width(rows)) > 3:
            raise source.error(line, f"has {width} columns and no header. {ask}")
        if not _are_unix_times(column(2)):
            return 0, 1, 2
        source.notify(f"{source.path}: left out column 3, which holds Unix times. {ask}")
        return 0, 1
    (first, second, weight), names = _roles(header), list(map(_plain, header))
    # pandas and R write their row numbers under an empty name.
    named = [i for i, name in enumerate(header) if name]
    if first is None or second is None:
        ends = [i for i in named if i != weight]
        if len(ends) < 2 or len(named) > 3 or (len(ends) > 2 and names[ends[0]] == "id"):
            raise source.error(line, f"it is not clear which columns hold the edges. {ask}")
        first, second = ends[:2]
    others = [i for i in named if i not in (first, second)]
    # networkx tells parallel edges apart by a "key".
    numeric = [
        i
        for i in others
        if any(map(_is_number, column(i)))
        and not (
            is_identifier(header[i])
            or names[i] == "key"
            or _TIME.fullmatch(names[i])
            or _are_unix_times(column(i))
        )
    ]
    weights = [i for i in others if _WEIGHT.fullmatch(names[i])]
    weights = weights or [i for i in others if _ROLES[2].fullmatch(names[i])] or numeric
    if len(weights) > 1:
        raise source.error(line, f"it is not clear which column holds the weights. {ask}")
    if weights and weight is None:
        source.notify(f"{source.path}: took the column {header[weights[0]]!r} for the weights.")
    if left := ", ".join(repr(header[i]) for i in others if i not in weights):
        source.notify(f"{source.path}: left out {left}; --columns chooses others.")
    return first, second, *weights


def _names_in_comment(comments: list[Row], rows: list[Row]) -> list[str] | None:
    """Return the names in a comment above the edges, such as SNAP's ``# FromNodeId ToNodeId``."""
    for _, cells in reversed([comment for comment in comments if comment[0] < rows[0][0]]):
        for names in (cells, " ".join(cells).lstrip("#%").split()):
            if _roles(names)[:2] == [0, 1] and len(names) == _usual_width(rows) > 2:
                return names
    return None


def _is_metis(source: Source, rows: list[Row], comments: list[Row]) -> bool:
    """Whether the rows are two counts and then each node's neighbours, as METIS lists a graph."""
    cells = [cell for _, row in rows for cell in row]
    if not 2 <= len(rows[0][1]) <= 4 or not all(c.isdecimal() and len(c) < 19 for c in cells):
        return False
    (top, sizes), *rest = rows
    n_nodes, n_edges, *code = map(int, sizes)
    named = unpacked_suffix(source.path) in (".graph", ".metis", ".chaco")
    # An empty line is a node with no neighbours.
    lists = {line - top - sum(top < at < line for at, _ in comments): row for line, row in rest}
    if not lists or max(lists) > n_nodes:
        return False
    if any(code):
        return named and code[0] in (1, 10, 11, 100, 101, 110, 111) and n_edges > 1
    pairs = {(node, int(other)) for node, row in lists.items() for other in row}
    near = {(u, v) for u, v in pairs if v <= max(lists)}
    mutual = all(u != v and (v, u) in near for u, v in near)
    return mutual and (len(near) == 2 * n_edges or len(near) > 20 or (named and bool(near)))


def find_layout(source: Source, options: Options) -> Layout:
    """Work out what the options leave open, and say so where a row is not read as an edge."""
    sample = _sample(source)
    separators = _SEPARATORS if options.separator is None else (options.separator,)
    parsed = {separator: _rows_under(source, sample, separator) for separator in separators}
    separator = _choose_separator({each: rows for each, (rows, _) in parsed.items()})
    rows, comments = parsed[separator]
    if not _usual_width(rows):
        return Layout(separator, 0, None, (0, 1, 2), 3, 2)
    if separator in " \t" and not options.columns and _is_metis(source, rows, comments):
        raise source.error(
            None,
            "is a METIS graph, which lists each node's neighbours and is not read. Save it as an "
            "edge list or as MatrixMarket. If it is an edge list, pass --columns.",
        )
    above, header = _find_header(rows, options.header)
    skip, titles = rows[above - 1][0] if above else 0, above - (header is not None)
    if titles:
        source.notify(f"{source.path}: took what is above line {rows[titles][0]} for a title.")
    if header and not options.header and not names_ends(header):
        source.notify(f"{source.path}: took line {skip} for a header; --no-header overrides that.")
    # Below a header, labels such as hashtags may begin every row.
    hashtags = [row for row in comments if header and row[0] > skip and row[1][0][1:2].strip()]
    body = rows[above:] + [row for row in hashtags if len(row[1]) == len(header or ())]
    usual = _usual_width(body)
    if header and len(header) == usual - 1 and names_ends(header):
        raise source.error(skip, f"the header has {len(header)} cells, but the rows have {usual}.")
    if options.columns:
        columns = _named_columns(source, options.columns, header)
    else:
        names = header or (_names_in_comment(comments, rows) if options.header is None else None)
        columns = _guess_columns(source, skip or rows[0][0], names, body)
    width = max(len(header or []) or usual, max(columns) + 1)
    return Layout(separator, skip, header, columns, width, usual)
