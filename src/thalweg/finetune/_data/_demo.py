"""Rows for ``--demo``, built from the docstrings of the running Python."""

import importlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path

from thalweg._io import storage_errors

_MODULES = """
    base64 bisect calendar cmath codecs collections contextlib copy csv datetime difflib filecmp
    fnmatch functools gettext glob heapq inspect ipaddress itertools json keyword linecache locale
    logging math mimetypes operator os pickle platform pprint random re secrets shlex shutil
    statistics string struct tempfile textwrap threading time traceback unicodedata urllib.parse
    uuid warnings weakref zlib
"""


def write_demo(folder: Path) -> Path:
    """Write a question and its answer for each documented function, and return the file."""
    path = folder / "docstrings.jsonl"
    with storage_errors(path), path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in _rows())
    return path


def _rows() -> Iterator[dict[str, str]]:
    seen = set()
    for module in _MODULES.split():
        for name, function in inspect.getmembers(
            importlib.import_module(module), inspect.isroutine
        ):
            summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            usable = 25 <= len(summary) <= 200 and summary.endswith(".") and "->" not in summary
            if usable and not name.startswith("_") and summary not in seen:
                seen.add(summary)
                yield {"prompt": f"What does {module}.{name} do in Python?", "completion": summary}
