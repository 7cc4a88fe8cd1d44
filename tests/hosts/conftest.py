import pytest

from tests.support.systems import WINDOWS

collect_ignore_glob = ["test_*.py"] if WINDOWS else []


@pytest.fixture
def customize(tmp_path, monkeypatch):
    """Gives code to every Python that starts from now on, the daemon and its workers included."""

    def write(code):
        (folder := tmp_path / "site").mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(folder))
        return folder

    return write
