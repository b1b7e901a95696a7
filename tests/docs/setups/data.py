from tests import tiny


def names(monkeypatch):
    return {"model": str(tiny.save("tiny", layers=1))}
