"""Brings the state of the lent folders up to date before a caller is answered."""

from ortcache.daemon.lending import Lending
from ortcache.daemon.scheduler import HUNG_SECONDS, SharedTask
from ortcache.daemon.server import Caller


class LoanReviews:
    def __init__(self, lending: Lending) -> None:
        self._lending = lending

    def wait(self, caller: Caller, key: str | None = None) -> None:
        """Review the loans of one artifact key, or all. A review that hangs is not waited for."""
        # Twice, because the first round may join reviews that began before this request.
        for _ in range(2):
            for task in self._lending.review(key):
                _wait(task, caller)


def _wait(task: SharedTask, caller: Caller) -> None:
    caller.wait(task.done, (task.started or 0) + HUNG_SECONDS, lambda: task.doing)
