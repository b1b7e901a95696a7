from pathlib import Path

from tests import tiny


def names(monkeypatch):
    tiny.write_rows(Path("rows.jsonl"), tiny.sums(16))
    return {"model": str(tiny.save("tiny", layers=1))}
