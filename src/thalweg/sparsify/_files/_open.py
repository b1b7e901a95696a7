"""Telling a file's format, and opening it."""

from collections.abc import Sequence
from pathlib import Path

from thalweg._checks import check_choice
from thalweg._io import Source, unpacked_suffix
from thalweg.errors import InputError
from thalweg.sparsify._files._edge_list import EdgeList
from thalweg.sparsify._files._format import GraphFile, Options
from thalweg.sparsify._files._hif import Hif
from thalweg.sparsify._files._hmetis import HMetis
from thalweg.sparsify._files._matrix_market import BANNER, MatrixMarket
from thalweg.sparsify._files._rows import Progress

FORMATS = ("snap", "csv", "mtx", "hmetis", "hif")
HYPER_FORMATS = ("hmetis", "hif")
_ALIASES = {"matrixmarket": "mtx", "hgr": "hmetis", "tsv": "csv"}
_SUFFIXES = {f".{name}": _ALIASES.get(name, name) for name in (*FORMATS, *_ALIASES)}
_SUFFIXES |= {".mm": "mtx", ".json": "hif"}


def format_by_name(path: Path) -> str | None:
    """Return the format that a file's name stands for, if any."""
    return _SUFFIXES.get(unpacked_suffix(path))


def find_format(source: Source, given: str | None) -> str:
    """Return the format that is given, or else the one that the file or its name shows."""
    if source.path.exists() and not (source.path.is_file() or source.path.is_dir()):
        raise source.error(None, "is a pipe or a device, which can be read only once. Save it.")
    if given is not None:
        name = _ALIASES.get(str(given).lower(), str(given).lower())
        check_choice("format", name, FORMATS)
        return name
    head = next(source.blocks(), "").lstrip()
    if head[: len(BANNER)].lower() == BANNER:
        return "mtx"
    json = head.startswith("{") and head[1:].lstrip().startswith('"')
    return format_by_name(source.path) or ("hif" if json else "snap")


def read_options(
    separator: str | None,
    header: bool | None,
    columns: str | Sequence[str | int] | None,
    decimal: str | None,
) -> Options:
    """Check the options of an edge list."""
    if separator is not None:
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator, separator)
        if len(separator) != 1 or not separator.isascii() or separator in '"#%\r\n\0':
            raise InputError(f"separator must be one character, tab or space, got {separator!r}.")
    names = None
    if columns is not None:
        names = columns.split(",") if isinstance(columns, str) else list(map(str, columns))
        if len(names) not in (2, 3):
            raise InputError(f"columns must be two labels and perhaps a weight, got {columns!r}.")
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be a point or a comma, got {decimal!r}.")
    return Options(separator, header, names, decimal)


def open_graph(source: Source, kind: str, options: Options, progress: Progress) -> GraphFile:
    """Read as much of a file as it takes to know its nodes."""
    if kind in ("snap", "csv"):
        return EdgeList(source, options, progress, csv=kind == "csv")
    if options != Options():
        raise source.error(
            None, f"is {kind}; separator, header, columns and decimal are for edge lists."
        )
    if kind == "hif":
        return Hif(source, progress)
    return MatrixMarket(source) if kind == "mtx" else HMetis(source)
