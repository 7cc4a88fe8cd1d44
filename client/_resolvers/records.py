"""Serving a session while no daemon runs, from the ready records that the daemon has left.

Starting a daemon takes longer than most CPU sessions, so those do not wait for it. A ready record
lists a model's files with their signatures, and has an entry for each of its CPU artifacts. An
entry is matched as a bundle's is, by ``facts.mismatch``. Nothing is judged here, and no key is
worked out. Whatever the outcome, a daemon is started after the load, when it takes no core from it.
"""

from __future__ import annotations

import os

from ortcache import _host
from ortcache._bookkeeping import holds, reports
from ortcache._common import VERSION, defects, facts, paths, protocol
from ortcache._common.embedding import reraise_app_exception
from ortcache._resolvers import Miss, connection, daemon, launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ortcache._common.messages import Ask, LoadedParams, LookupReply, Record
    from ortcache._resolvers import Offer, Request

STARTING = "no daemon was running; one is being started, and builds it if need be"
UNDESCRIBED = "its options change the session in a way that the key cannot cover"


class OnlyTheDaemonKnows(Exception):
    """It may well be a hit, but the records cannot tell."""


def resolve(request: Request) -> Offer | Miss | None:
    """Return None for a request that is worth waiting for a daemon to start."""
    if not request.is_session:
        return None
    if not request.is_for_cpu():
        names = [provider["name"] for provider in request.ask.get("providers", ())]
        defect = defects.suspected(request.ask["runtime"]["folder"], names)
        return NoDaemon(request, defect) if defect and request.wait is None else None
    try:
        reply = find(paths.cache_dir(), request.path, request.ask)
    except (OnlyTheDaemonKnows, OSError) as error:
        reraise_app_exception(error)
        return None
    if reply and not (request.copy and daemon.changed_file([request.copy])):
        return _RecordHit(request, reply)
    return None if request.wait else NoDaemon(request)


def find(root: str, path: str, ask: Ask) -> LookupReply | None:
    """The reply that the daemon would give for a hit, or None. Raises OnlyTheDaemonKnows."""
    if not paths.is_ours_to_write(root):
        raise OnlyTheDaemonKnows
    try:
        with open(
            f"{root}/{paths.READY}/{paths.record_name(path)}", "rb", opener=_host.open_file
        ) as file:
            record: Record = protocol.decode(file.read().decode())
        is_older = protocol.release(record["version"]) < protocol.release(VERSION)
        if is_older or record["store"] != paths.store_identity(root):
            raise OnlyTheDaemonKnows
        if record["path"] != path or daemon.changed_file(record["model"]):
            return None
        for entry in record["entries"]:
            if not facts.mismatch(entry, ask) and not daemon.changed_file(entry["files"]):
                _check_no_crash(entry["reply"])
                return {**entry["reply"], "load_options": facts.load_options(entry, ask)}
    except FileNotFoundError:
        # Release 0.1.0 left no records.
        if os.path.isdir(f"{root}/artifacts-v1") and not os.path.isdir(f"{root}/{paths.READY}"):
            raise OnlyTheDaemonKnows from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # the record is damaged
        reraise_app_exception(error)
    return None


def start_daemon() -> str | None:
    """Start one in the background. Return why it cannot start, if that is known."""
    try:
        root = paths.cache_dir()
        launch.start_in_background(root, lambda: connection.listens(paths.socket_path(root)))
    except Exception as error:
        reraise_app_exception(error)
        return protocol.one_line(error)
    return None


def has_default_settings() -> bool:
    """Only the daemon reads the settings. Without a file, an app knows them too."""
    return not os.path.lexists(paths.config_file())


class NoDaemon(Miss):
    """The model is loaded plainly, and the daemon that then starts decides whether to build it."""

    def __init__(self, request: Request, defect: str | None = None) -> None:
        """With a ``defect``, its provider is known to save nothing that can be loaded."""
        super().__init__(defect or STARTING, "failed" if defect else "building")
        self._request, self._defect = request, defect

    def conclude(self, seconds: float | None) -> Miss:
        if self._defect:
            reports.warn_of_defect(self._defect)
        if self._defect or self._request.wait is not None:
            seconds = None  # it is built however quickly it loads
        daemon.ask_for_build(self._request, seconds)
        if problem := start_daemon():
            return Miss(problem)
        if self._request.ask.get("opaque") or self._request.ask.get("unrecorded"):
            return Miss(UNDESCRIBED)
        least = protocol.DEFAULT_MIN_SAVING
        if seconds is not None and not protocol.pays(seconds, least) and has_default_settings():
            return daemon.too_quick(seconds, least)
        return self


class _RecordHit(daemon.Hit):
    def _tell_loaded(self, outcome: LoadedParams) -> None:
        """With ``alone``, the daemon counts the lookup that it never saw."""
        super()._tell_loaded({"alone": True, **outcome})
        start_daemon()


def _check_no_crash(reply: LookupReply) -> None:
    for name in os.listdir(reply["marks"]):
        key, token = holds.parse_marker(name) or ("", 0)
        if key == reply["key"] and not holds.is_alive(reply["holds"], token):
            raise OnlyTheDaemonKnows
