import pytest
from scripted_engine import scripted, write_artifact


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """An empty current folder, but for the scripted artifact `model`."""
    monkeypatch.chdir(tmp_path)
    write_artifact(tmp_path / "model")
    with scripted():
        yield
