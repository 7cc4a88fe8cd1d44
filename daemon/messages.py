"""The parameters of the protocol's methods, as types that reject unknown and invalid values.

``docs/reference/protocol.md`` says what each field means. Their names never change.
"""

import math
from typing import Annotated, Any

from msgspec import Meta

from ortcache import host
from ortcache._common import paths, protocol
from ortcache._common.protocol import OrtcacheError
from ortcache._common.signature import Signature
from ortcache.compiler.ask import Message
from ortcache.daemon.server import Caller
from ortcache.workers.tasks import Task

Params = dict[str, Any]
Reply = dict[str, Any]
Seconds = Annotated[float, Meta(ge=0)]


class OfModel(Message, frozen=True):
    path: str
    ask: dict[str, Any] = {}
    wait: bool | Seconds | None = False
    implicit: bool = False
    hold: bool = False
    measures: bool = False
    borrows: bool = False
    retry: bool = False
    sees: dict[str, Signature | None] | None = None


class Command(OfModel, frozen=True):
    force: bool = False
    # Answer with the miss "claimed", instead of waiting for another machine's build.
    defer: bool = False
    # The command's own ORTCACHE_REMOTE and credentials.
    remote_env: dict[str, str] = {}


class Loaded(Message, frozen=True):
    path: str
    key: str
    saved: float = 0.0
    error: str | None = None
    # The hit came from a ready record, so no lookup has counted it.
    alone: bool = False


class Missed(Message, frozen=True):
    path: str | None = None
    # The client sends one of: the reason for its own bypass; the configuration, signatures and load
    # time, for the daemon to judge; or only the load time, if that was below build.min_saving.
    reason: str | None = None
    ask: dict[str, Any] | None = None
    sees: dict[str, Signature | None] = {}
    seconds: Seconds | None = None


class Keep(Message, frozen=True):
    ask: dict[str, Any]
    size: Annotated[int, Meta(ge=0)]
    seconds: Seconds | None = None
    name: str | None = None
    wait: bool | Seconds | None = None


class Folders(Message, frozen=True):
    folders: list[str]
    ask: dict[str, Any] = {}
    include: list[str] = []
    exclude: list[str] = []
    # The interpreter of the caller's active environment, which is built for too.
    active: str | None = None


class Paths(Message, frozen=True):
    paths: list[str]


class Collect(Message, frozen=True):
    max_size: Annotated[int, Meta(ge=0)] | None = None
    older_than: Seconds | None = None
    dry_run: bool = False


class Status(Message, frozen=True):
    limit: Annotated[int, Meta(ge=0)] | None = None


def checked_path(given: str) -> str:
    if not host.is_absolute(given):
        text = f"{given[:200]!r} is not an absolute path"
        raise OrtcacheError(text, None, protocol.INVALID_PARAMS)
    return paths.absolute(given)


def finished(task: Task, caller: Caller) -> Task:
    """Wait for the task, with heartbeats to the caller."""
    caller.wait(task.done, math.inf, lambda: task.doing)
    return task
