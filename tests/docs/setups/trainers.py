import datasets

from tests import tiny


def names(monkeypatch):
    rows = datasets.Dataset.from_list(tiny.sums(20))
    return {"model": tiny.model(layers=1).cpu(), "rows": rows, "tokenizer": tiny.tokenizer()}
