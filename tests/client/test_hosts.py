"""What can be checked of macOS without it."""

import os

import pytest

from tests.support import systems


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
