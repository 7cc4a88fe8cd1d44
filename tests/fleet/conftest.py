import pytest

from tests.store.test_remote import bucket, other, server  # noqa: F401


@pytest.fixture
def shared(tmp_path, monkeypatch):
    """A folder as the shared cache of every machine in the test."""
    monkeypatch.setenv("ORTCACHE_REMOTE", (tmp_path / "shared").as_uri())
    (tmp_path / "shared").mkdir()
    return tmp_path / "shared"


@pytest.fixture(params=["shared", "bucket"])
def remote(request):
    """Each kind of shared cache, as an obstore store."""
    from obstore.store import LocalStore

    found = request.getfixturevalue(request.param)
    return LocalStore(found) if request.param == "shared" else found
