"""Asking the daemon about a model, and telling it afterwards how the session was served.

A path may lead to another file, or to none, in a container. So a request says which files its
paths lead to here, and a hit says which files its paths lead to there.

What the app has to tell is sent as a notification, which nobody waits for. Without a connection it
goes into a journal, which the next daemon reads.
"""

from __future__ import annotations

from time import monotonic

from ortcache import _host
from ortcache._bookkeeping import reports
from ortcache._bookkeeping.holds import CrashMarker
from ortcache._common import environment, paths, protocol
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import NotRunning, OrtcacheError
from ortcache._resolvers import Miss, Offer, connection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any, Literal

    from ortcache._common.messages import (
        LoadedParams,
        LookupParams,
        LookupReply,
        MissedParams,
        MissedReply,
        Sees,
    )
    from ortcache._common.signature import Seen
    from ortcache._resolvers import Answer, Request

CHANGED = "the model or the provider's folder changed meanwhile"
COMPILED_AGAIN = "the provider compiled the model again despite its cache"
# Beyond this size no daemon is coming, and only counts are lost.
MAX_JOURNAL_BYTES = 1 << 20
# A person takes a longer silence for a hang.
ANNOUNCE_SECONDS = 3.0
# A file that is being replaced also looks different to two processes, but not again and again.
_TRIES = 3


def from_running_daemon(request: Request) -> Offer | Miss | None:
    try:
        return _resolve(request, start="to replace")
    except NotRunning:
        return None


def from_started_daemon(request: Request) -> Offer | Miss:
    return _resolve(request, start=True)


def _resolve(request: Request, start: connection.Start) -> Offer | Miss:
    request.check_interpreter()
    params: LookupParams = {"path": request.path, "ask": request.ask, "wait": request.wait}
    if request.is_session:
        params["hold"] = True
        params["measures"] = request.wait is None
        params["borrows"] = not request.is_for_cpu()
    if request.forgets_failures:
        params["retry"] = True
    reply = call_about_model("lookup", params, _Progress(request), start=start, wait=request.wait)
    if request.copy and changed_file([request.copy]):
        raise OrtcacheError(CHANGED)
    if log := environment.log():
        log.write(f"the daemon answered {reply['state']}: {reply['reason'] or reply['artifact']}")
    answer = Hit(request, reply) if reply["state"] == "hit" else DaemonMiss(request, reply)
    if "loan" in reply:
        from ortcache._resolvers.loans import LoanOffer

        return LoanOffer(request, reply, answer)
    return answer


def call_about_model(
    method: str,
    params: Mapping[str, Any],
    progress: connection.Progress | None = None,
    *,
    start: connection.Start = True,
    wait: float | None = True,
) -> LookupReply:
    """Call a method that answers as ``lookup`` does, and check that it meant the same files."""
    named = protocol.files_named_in(params["path"], params["ask"])
    before = None
    for _ in range(_TRIES):
        sees = _signatures(named)
        reply: LookupReply = connection.call(
            method, {**params, "sees": sees}, progress=progress, start=start, wait=wait
        )
        if odd := changed_file(reply.get("files", ())):
            reply = protocol.miss(protocol.other_file(odd))
            reply["miss"], reply["hint"] = protocol.OTHER_FILES, protocol.OTHER_FILES_HINT
        if reply.get("miss") != protocol.OTHER_FILES:
            break
        # If nothing here has changed meanwhile, the difference is real, and another try is futile.
        now = _signatures([*named, odd] if odd else named)
        if now == (before if odd else sees):
            break
        before = now
        if method == "lookup":
            method = "peek"  # the daemon has counted this lookup once
    return reply


def changed_file(files: Iterable[Seen]) -> str | None:
    """The first of these paths that does not have its signature here."""
    for name, theirs in files:
        if _host.signature(name) != (theirs and tuple(theirs)):
            return name
    return None


def tell(method: Literal["loaded", "missed"], params: LoadedParams | MissedParams) -> None:
    """Tell the daemon, now or through its journal. This neither waits nor raises."""
    try:
        if not _host.SUPPORTED or connection.notify(method, params):
            return
        if paths.is_ours_to_write(root := paths.cache_dir()):
            line = {"method": method, "params": params}
            reports.append_line(f"{root}/{paths.JOURNAL}", line, create_up_to=MAX_JOURNAL_BYTES)
    except Exception as error:
        reraise_app_exception(error)


def ask_for_build(request: Request, seconds: float | None) -> None:
    """The daemon builds the model if a plain load of this CPU time pays, or if it is None."""
    tell("missed", _missed(request, seconds))


def judge_load(request: Request, seconds: float) -> Miss:
    """As ``ask_for_build``, for a request that no lookup has seen. Return the daemon's verdict."""
    try:
        params = _missed(request, seconds if request.wait is None else None)
        reply: MissedReply = connection.call("missed", params, wait=request.wait)
        miss = Miss(reply["reason"], reply["state"])
        miss.is_too_quick = reply["quick"]
    except Exception as error:
        reraise_app_exception(error)
        return Miss(protocol.one_line(error))
    return miss


def _missed(request: Request, seconds: float | None) -> MissedParams:
    sees = _signatures(protocol.files_named_in(request.path, request.ask))
    return {"path": request.path, "seconds": seconds, "ask": request.ask, "sees": sees}


def too_quick(seconds: float, min_saving: float) -> Miss:
    miss = Miss(protocol.too_quick(seconds, min_saving))
    miss.is_too_quick = True
    return miss


class Hit(Offer):
    """An artifact in the store."""

    def __init__(self, request: Request, reply: LookupReply) -> None:
        assert reply["artifact"] and reply["load_options"]
        super().__init__(reply["artifact"], reply["load_options"])
        self._request, self._reply = request, reply
        self._has_compiled_again = False
        _take_common_fields(self, reply)
        if request.is_session:
            self.holds = [*self.holds, (reply["holds"], reply["folder"])]
            self.added_metadata = reply.get("added_metadata")
            self.crash_marker = CrashMarker(
                key=reply["key"],
                folder=reply["marks"],
                holds_file=reply["holds"],
                introduce=connection.introduce,
            )

    def still_valid(self) -> bool:
        """Where ORT has read the source itself, that may have changed since the answer."""
        if not (before := self._reply.get("confirm")):
            return True
        params: LookupParams = {"path": self._request.path, "ask": self._request.ask, "hold": True}
        try:
            after = call_about_model("peek", params, wait=False).get("confirm")
        except Exception as error:
            reraise_app_exception(error)
            return False
        self._has_compiled_again = after != before
        return after is not None and after["source"] == before["source"]

    def accept(self, seconds: float) -> Offer | Miss:
        if self._has_compiled_again:
            return self._miss(COMPILED_AGAIN)
        if self._reply.get("release_memory"):
            _host.release_memory()
        if plain_seconds := self._reply["plain_seconds"]:
            self.seconds_saved = plain_seconds - seconds
        self._tell_loaded({"saved": self.seconds_saved} if self.seconds_saved else {})
        return self

    def reject(self, error: str | None) -> Miss:
        if error is None:
            return self._miss(CHANGED)
        self._tell_loaded({"error": error})
        return self._miss(f"the artifact did not load: {error}")

    def _tell_loaded(self, outcome: LoadedParams) -> None:
        if outcome:
            tell("loaded", {"path": self._request.path, "key": self._reply["key"], **outcome})

    def _miss(self, reason: str) -> Miss:
        return miss_instead_of(self._reply, reason)


class DaemonMiss(Miss):
    """A miss that the daemon has decided."""

    def __init__(self, request: Request, reply: LookupReply) -> None:
        super().__init__(reply["reason"] or "", reply["state"])
        self._request, self._reply = request, reply
        _take_common_fields(self, reply)
        self.faster_options = reply.get("faster_options")

    def conclude(self, seconds: float | None) -> Miss:
        if warning := self._reply.get("warning"):
            reports.warn_of_defect(warning)
        if self.miss_kind != protocol.UNMEASURED:
            return self
        min_saving = self._reply["min_saving"]
        if seconds is not None and not warning and not protocol.pays(seconds, min_saving):
            tell("missed", {"path": self._request.path, "seconds": seconds})
            return too_quick(seconds, min_saving)
        ask_for_build(self._request, None if warning else seconds)
        self.reason = protocol.slow_to_load(self._reply.get("outlook", "built"))
        return self


class Bypass(Miss):
    """A miss that the client has decided. The daemon is told, so that `status` shows it."""

    def __init__(self, request: Request, reason: str) -> None:
        super().__init__(reason)
        self._path = request.path or None

    def conclude(self, seconds: float | None) -> Miss:
        tell("missed", {"path": self._path, "reason": self.reason})
        return self


def miss_instead_of(reply: LookupReply, reason: str) -> Miss:
    """The miss that follows if what this reply offered cannot be used."""
    miss = Miss(reason)
    _take_common_fields(miss, reply)
    return miss


def _take_common_fields(answer: Answer, reply: LookupReply) -> None:
    answer.miss_kind, answer.waited = reply.get("miss"), reply.get("waited")
    answer.source_options = reply.get("source_options")
    # While an app holds this, no build of the model takes its device.
    if "in_use" in reply:
        answer.holds = [(reply["holds"], reply["in_use"])]


def _signatures(paths: list[str]) -> Sees:
    return {path: _host.signature(path) for path in paths}


class _Progress:
    """Is called at each heartbeat of the daemon, and announces a long wait once."""

    def __init__(self, request: Request) -> None:
        self._request, self._announce_at = request, monotonic() + ANNOUNCE_SECONDS

    def __call__(self, doing: str) -> None:
        if monotonic() >= self._announce_at:
            self._announce_at, ask = float("inf"), self._request.ask
            names = (provider["name"] for provider in ask.get("providers", ()))
            first = next((name for name in names if name in ask["runtime"]["providers"]), "CPU")
            being = "downloaded" if doing.startswith("downloading") else "built"
            reports.announce_wait(
                self._request.path, being, first.removesuffix("ExecutionProvider")
            )
