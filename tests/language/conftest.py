import pytest


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("waylore.language.endpoint.FIRST_BACKOFF_S", 0.001)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "WAYLORE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
