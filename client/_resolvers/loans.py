"""Loading the source with a cache folder that the daemon has lent to the app's provider.

Some providers can only save their work into a folder of their own, and name its files in ways that
do not follow the model's content. So the daemon keeps one folder for each content, and lends it to
one session at a time.
"""

from __future__ import annotations

from ortcache._resolvers import Miss, Offer, daemon

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ortcache._common.messages import LoadedParams, LookupReply
    from ortcache._resolvers import Request

_NOT_HELD = "the folder that was lent to its provider could not be locked"


class LoanOffer(Offer):
    is_source = True

    def __init__(self, request: Request, reply: LookupReply, answer: Offer | Miss) -> None:
        """``answer`` is what the daemon said of the model, and is what the app is told."""
        self._loan = loan = reply["loan"]
        super().__init__(request.path, loan["load_options"])
        self._reply, self._answer, self._is_taken = reply, answer, False
        self._loaded: LoadedParams = {"path": request.path, "key": loan["key"]}
        self.holds = [(reply["holds"], loan["folder"])]
        if "in_use" in reply:
            self.holds.append((reply["holds"], reply["in_use"]))
        self.source_options = answer.source_options
        # An empty folder cannot be the cause of an error.
        self.fails_as_source = not loan["is_filled"]

    def take(self, *, is_held: bool) -> bool:
        """Once told, the daemon goes by the hold. Without one it would lend the folder twice."""
        if is_held:
            self._is_taken = True
            daemon.tell("loaded", self._loaded)
        return is_held

    def still_valid(self) -> bool:
        return not daemon.changed_file(self._loan["files"])

    def accept(self, seconds: float) -> Offer | Miss:
        return self._answer.conclude(seconds) if isinstance(self._answer, Miss) else self._answer

    def reject(self, error: str | None) -> Miss:
        if error is None:
            reason = daemon.CHANGED if self._is_taken else _NOT_HELD
            return daemon.miss_instead_of(self._reply, reason)
        reason = f"the provider's folder did not load: {error}"
        return _FolderFailed(daemon.miss_instead_of(self._reply, reason), self._loaded)


class _FolderFailed(Miss):
    def __init__(self, miss: Miss, loaded: LoadedParams) -> None:
        super().__init__(miss.reason or "")
        self.holds, self.source_options, self._loaded = miss.holds, miss.source_options, loaded

    def conclude(self, seconds: float | None) -> Miss:
        # The source has loaded without the folder, so it is now clear that the folder is to blame.
        daemon.tell("loaded", {**self._loaded, "error": self.reason})
        return self
