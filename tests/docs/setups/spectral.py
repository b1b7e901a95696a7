from tests import tiny


def names(monkeypatch):
    return {"model": tiny.model(), "loader": [tiny.batch(0), tiny.batch(1)]}
