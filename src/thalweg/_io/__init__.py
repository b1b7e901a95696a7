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
from thalweg._io._journal import Journal
from thalweg._io._json import parse_json, spelling
from thalweg._io._lock import LOCK, claim_folder
from thalweg._io._records import Record, in_pieces, kind_of, read_records, without_nulls
from thalweg._io._splice import Edit, splice
from thalweg._io._table import NoHeaderError, body, column_name, find_table, read_table
from thalweg._io._text import RECORD_LIMIT, Source
from thalweg._io._versioned import check_content, read_versioned

__all__ = [
    "LOCK",
    "RECORD_LIMIT",
    "Edit",
    "Journal",
    "NoHeaderError",
    "Record",
    "Source",
    "any_number",
    "atomic_write",
    "body",
    "check_content",
    "check_target",
    "claim_folder",
    "column_name",
    "compressed_write",
    "decimal_mark",
    "escape_formula",
    "find_table",
    "in_pieces",
    "is_identifier",
    "kind_of",
    "parse_json",
    "proven_mark",
    "publish",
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
