"""Reading files as people save them, and writing files that are never half there."""

from thalweg._io._atomic import (
    atomic_write,
    check_target,
    compressed_write,
    publish,
    storage_errors,
    unpacked_suffix,
    write_json,
)
from thalweg._io._cells import (
    any_number,
    decimal_mark,
    escape_formula,
    is_identifier,
    proven_mark,
    to_number,
    witnesses,
)
from thalweg._io._grid import Grid, listed, read_grid
from thalweg._io._journal import Journal
from thalweg._io._json import parse_json, spelling
from thalweg._io._layout import Reading
from thalweg._io._lock import LOCK, claim_folder
from thalweg._io._npy import NpyFile, check_no_columns, is_npy
from thalweg._io._records import Record, in_pieces, kind_of, read_records, without_nulls
from thalweg._io._room import allocate, check_memory
from thalweg._io._splice import Edit, splice
from thalweg._io._table import NoHeaderError, body, column_name, find_table, read_table
from thalweg._io._text import RECORD_LIMIT, Source
from thalweg._io._versioned import check_content, read_versioned

__all__ = [
    "LOCK",
    "RECORD_LIMIT",
    "Edit",
    "Grid",
    "Journal",
    "NoHeaderError",
    "NpyFile",
    "Reading",
    "Record",
    "Source",
    "allocate",
    "any_number",
    "atomic_write",
    "body",
    "check_content",
    "check_memory",
    "check_no_columns",
    "check_target",
    "claim_folder",
    "column_name",
    "compressed_write",
    "decimal_mark",
    "escape_formula",
    "find_table",
    "in_pieces",
    "is_identifier",
    "is_npy",
    "kind_of",
    "listed",
    "parse_json",
    "proven_mark",
    "publish",
    "read_grid",
    "read_records",
    "read_table",
    "read_versioned",
    "spelling",
    "splice",
    "storage_errors",
    "to_number",
    "unpacked_suffix",
    "without_nulls",
    "witnesses",
    "write_json",
]
