"""What follows from each kind of failure: what it blocks, and for how long. Pure.

Only ORT's own refusal of a model is permanent. Any other failure may have been caused by the
machine, so it blocks retries for a pause that grows each time the failure repeats.
"""

import time
from typing import Literal, NamedTuple

import xxhash

from ortcache._common import VERSION
from ortcache.store.records import Failure, Model

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
# A pause may be this many times as long as the work that failed, whatever its rule's limit.
COST_FACTOR = 10

# What a failure blocks:
#   artifact   serving the stored artifact; this is called a quarantine
#   key        every build of this key
#   content    builds from files with exactly these names and metadata
#   file       builds from this file, until it changes
#   toolchain  builds for this configuration, with its interpreter and variables
Scope = Literal["artifact", "key", "content", "file", "toolchain"]
BUILD_SCOPES: tuple[Scope, ...] = ("content", "file", "toolchain", "key")


class Rule(NamedTuple):
    scope: Scope
    # The first pause in seconds, or None if the failure is permanent.
    pause: float | None = None
    # Each later pause is this many times the previous one, up to ``longest``.
    factor: float = 4
    longest: float = 10 * MINUTE
    ends_with_settings: bool = False


RULES: dict[str, Rule] = {
    "refused": Rule("content"),
    "bypassed": Rule("content"),
    "oversize": Rule("key", ends_with_settings=True),
    "unsound": Rule("content", pause=HOUR, longest=7 * DAY),
    "crashed": Rule("content", pause=10, longest=DAY),
    "file": Rule("file", pause=1, longest=DAY),
    # This is the normal end of a build whose model was replaced, so the first retry is immediate.
    "changed": Rule("file", pause=0, factor=16, longest=DAY),
    "setup": Rule("toolchain", pause=1),
    "provider": Rule("toolchain", pause=MINUTE, longest=DAY),
    "memory": Rule("key", pause=1),
    "killed": Rule("key", pause=1),
    "timeout": Rule("key", pause=1, ends_with_settings=True),
    "disk": Rule("key", pause=1, ends_with_settings=True),
    "internal": Rule("key", pause=1, longest=HOUR),
    "unloadable": Rule("artifact", pause=0, longest=HOUR),
    # The artifact may not have caused the crash, so even this quarantine ends.
    "app crashed": Rule("artifact", pause=7 * DAY, longest=7 * DAY),
    "app died": Rule("artifact", pause=MINUTE, factor=60, longest=DAY),
}


class FailureKey(NamedTuple):
    """The key of a row in the table of failures, which is stored as its string."""

    artifact_key: str
    # Narrows the failure to its scope. Empty if it blocks every build of the artifact.
    qualifier: str = ""

    @classmethod
    def of(
        cls, scope: Scope, artifact_key: str, model: Model | None = None, ask_id: str = ""
    ) -> "FailureKey":
        if scope == "key":
            return cls(artifact_key)
        if scope == "artifact":
            return cls(artifact_key, "artifact")
        if scope == "toolchain":
            return cls(artifact_key, ask_id)
        assert model
        identity = ascii((model.layout, model.metadata, scope == "file" and model.files))
        return cls(artifact_key, xxhash.xxh3_64_hexdigest(identity.encode()))

    @classmethod
    def parse(cls, stored: str) -> "FailureKey":
        artifact_key, _, qualifier = stored.partition(" ")
        return cls(artifact_key, qualifier)

    def __str__(self) -> str:
        return f"{self.artifact_key} {self.qualifier}" if self.qualifier else self.artifact_key


def is_in_force(failure: Failure, now: float, limits: str) -> bool:
    """A failure also ends with its release of ortcache, or when the clock is set back past it."""
    is_current = not failure.retry_at or failure.at <= now < failure.retry_at
    return is_current and failure.limits in (VERSION, f"{VERSION} {limits}")


def next_failure(
    kind: str, key: str, reason: str, *, last: Failure | None, now: float, took: float, limits: str
) -> Failure:
    """Return the row to store, given the last one with this key and how long the work took."""
    rule, retry_at = RULES[kind], 0.0
    if (pause := rule.pause) is not None:
        if last and 0 < last.retry_at <= now < last.retry_at + DAY:
            pause = max(pause, 1, rule.factor * (last.retry_at - last.at))
        if pause:
            pause = max(pause, took)
        retry_at = now + min(pause, max(rule.longest, COST_FACTOR * took))
    if rule.scope == "artifact":
        until = time.strftime("%b %d %H:%M", time.localtime(retry_at))
        reason += f", so apps load the model itself until {until}, or `ortcache build` is run"
    return Failure(
        key=key,
        reason=reason,
        at=now,
        state="bypassed" if kind == "bypassed" else "failed",
        retry_at=retry_at,
        limits=f"{VERSION} {limits}" if rule.ends_with_settings else VERSION,
    )


def is_expired(failure: Failure, *, now: float, remember: float, is_wanted: bool) -> bool:
    """Whether to delete the row. It outlives its pause by a day, so that the next is longer."""
    if failure.retry_at:
        return now > failure.retry_at + DAY
    return now > failure.at + remember and not is_wanted
