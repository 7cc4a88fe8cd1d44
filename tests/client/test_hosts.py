"""The system layer: what an app imports of it, and what can be checked of macOS without a Mac."""

import os
import sys

import pytest

from tests.support import systems
from tests.support.harness import run


@systems.unix("it stands in for fcntl")
@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_flushes_the_drives_cache_where_it_can(path, monkeypatch, is_supported):
    from ortcache.host import darwin

    def full_sync(fd, request):
        calls.append(request)
        if not is_supported:
            raise OSError("Operation not supported")

    calls = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr("fcntl.fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append("plain"))
    darwin.make_durable(path)
    assert calls == ["full", "plain"][: 2 - is_supported]


@pytest.mark.skipif(sys.platform != "linux", reason="the other systems have other modules")
def test_an_app_imports_only_three_modules_of_the_system_layer():
    code = "import sys, ortcache; print(*sorted(n for n in sys.modules if 'host' in n))"
    imported = run(sys.executable, "-c", code).stdout.split()
    assert imported == ["ortcache._host", "ortcache._host.linux", "ortcache._host.posix"]
