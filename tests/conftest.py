"""The fixtures that all tests share, and the settings that make property tests repeatable."""

import os
import shutil
import signal

# This must be set before onnxruntime is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import pytest
from hypothesis import HealthCheck, settings

from tests.support import graphs
from tests.support.harness import LONG, Cache, Gate

# A shell ignores SIGINT in a background job, and the commands that tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)
onnxruntime.set_default_logger_severity(3)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=3000 if LONG else 120,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    """Keep every test away from the user's cache, settings and cloud credentials."""
    for name in list(os.environ):
        if name.startswith(("ORTCACHE_", "AWS_", "GOOGLE_", "AZURE_")) and "_TEST_" not in name:
            monkeypatch.delenv(name)
    monkeypatch.setenv("ORTCACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ORTCACHE_CONFIG", str(tmp_path / "cache.toml"))
    for name in ("XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "xdg"))


@pytest.fixture
def make_cache(tmp_path):
    """Create caches by name. Afterwards, stop their daemons and check the logs for tracebacks."""
    made = []

    def make(name):
        top_folder = name.partition("/")[0]
        made.append(Cache(root=tmp_path / name, config=tmp_path / f"{top_folder}.toml"))
        return made[-1]

    yield make
    for cache in made:
        cache.close()
        log = cache.root / "daemon.log"
        text = log.read_text("utf-8", "replace") if log.exists() else ""
        shutil.rmtree(cache.root / "artifacts-v1", ignore_errors=True)
        if not LONG:
            print(text[-6000:])
        assert "Traceback" not in text


@pytest.fixture
def cache(make_cache):
    """The cache that the test's environment variables name."""
    return make_cache("cache")


@pytest.fixture
def models(tmp_path):
    """An empty folder for models."""
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def path(models):
    """The path of a small model in that folder."""
    return graphs.save(graphs.seeded(0), models / "model.onnx")


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """A closed ``Gate``, which pauses the compiles of any daemon that the test starts."""
    made = Gate(tmp_path / "gate")
    monkeypatch.setenv("PYTHONPATH", str(made.folder))
    return made
