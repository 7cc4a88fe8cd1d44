"""Claims in the shared cache, by which machines agree on who does a piece of work.

A claim is the object ``<name>.<n>``, and the one with the highest number counts. It is taken with
a conditional create, the only condition that every kind of remote supports. Its holder rewrites it
regularly, and deletes it when done. If it stops changing, the next number takes its place.

No two clocks are compared for that: each machine times by itself how long a claim has stayed the
same. Even so a claim is only advice, since some servers ignore the condition.
"""

import os
import time
from typing import NamedTuple

from ortcache.store.objects import CLAIMS, Objects
from ortcache.store.records import CLAIM_RENEWAL_SECONDS

TAKEOVER_SECONDS = 8 * CLAIM_RENEWAL_SECONDS
# The name of the claim that `gc --remote` holds while it deletes files.
COLLECTING = "gc"
# A claim that has been taken over or left behind this often is not followed any further.
_MAX_NUMBER = 100
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.2, 3.0
_OWNER_DIGITS = 32


class Seen(NamedTuple):
    """The claim that counts. An empty body means that there is none, or that it was given up."""

    number: int
    body: bytes


class Claim:
    """One machine's view of the claims with one name. Use it while the remote is connected."""

    def __init__(self, objects: Objects, name: str) -> None:
        self._objects, self._name = objects, name
        self._owner, self._renewals = os.urandom(_OWNER_DIGITS // 2).hex(), 0
        self._seen, self._seen_since = Seen(-1, b""), time.monotonic()
        self._pause = _FIRST_PAUSE_SECONDS
        # Everyone else who was seen to hold it.
        self.other_owners: set[bytes] = set()
        self.is_ours = False

    @property
    def object_name(self) -> str:
        return self._numbered(self._seen.number)

    def is_held_by_another(self) -> bool:
        """Look at the claim again. One that has not changed for long enough is not held."""
        seen = Seen(-1, b"")
        while seen.number < _MAX_NUMBER:
            if (body := self._objects.read(self._numbered(seen.number + 1))) is None:
                break
            seen = Seen(seen.number + 1, body)
        if seen != self._seen:
            self._seen, self._seen_since = seen, time.monotonic()
        if not seen.body or self.has_expired():
            return False
        self.other_owners.add(seen.body[:_OWNER_DIGITS])
        return True

    def has_expired(self) -> bool:
        return bool(self._seen.body) and time.monotonic() - self._seen_since >= TAKEOVER_SECONDS

    def looks_abandoned(self) -> bool:
        """A read-only machine cannot take a dead claim over, so it guesses by its own clock."""
        found = self._objects.head(self.object_name)
        return not found or time.time() - found.modified > 10 * TAKEOVER_SECONDS

    def take(self) -> bool:
        """Try to take the claim, after ``is_held_by_another`` has returned False."""
        number, body = self._seen.number + 1, self._next_body()
        self._objects.create(self._numbered(number), body)
        # Only the body tells who won, since a retried create fails if its first try succeeded.
        self.is_ours = self._objects.read(self._numbered(number)) == body
        if self.is_ours:
            self._seen = Seen(number, body)
        return self.is_ours

    def pause(self) -> None:
        """Sleep before the next look, a little longer each time."""
        time.sleep(self._pause)
        self._pause = min(self._pause * 1.3, _MAX_PAUSE_SECONDS)

    def renew(self) -> bool:
        """Return False if another machine has taken it over."""
        if self._is_still_ours():
            self._objects.put(self.object_name, self._next_body())
        return self.is_ours

    def release(self) -> None:
        """Remove it along with the dead ones before it.

        One that was taken over must stay, since readers stop at the first number that is missing.
        """
        if self._is_still_ours():
            self.is_ours = False
            for number in range(self._seen.number + 1):
                self._objects.withdraw(self._numbered(number))

    def _is_still_ours(self) -> bool:
        self.is_ours = (
            self.is_ours
            and (self._objects.read(self.object_name) or b"").startswith(self._owner.encode())
            and self._objects.read(self._numbered(self._seen.number + 1)) is None
        )
        return self.is_ours

    def _numbered(self, number: int) -> str:
        return f"{CLAIMS}/{self._name}.{number}"

    def _next_body(self) -> bytes:
        self._renewals += 1
        return f"{self._owner} {self._renewals}\n".encode()
