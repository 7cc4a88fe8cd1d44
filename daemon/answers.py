"""The two final answers to a lookup. ``methods/replies.py`` turns them into protocol replies."""

from typing import NamedTuple

from ortcache._common.messages import MissKind, State
from ortcache._common.signature import Seen
from ortcache.compiler.plan import Plan
from ortcache.store.records import Artifact, Model


class Hit(NamedTuple):
    plan: Plan
    model: Model
    artifact: Artifact
    # Every file that the app will load, or on which the answer depends.
    files: list[Seen]


class Miss(NamedTuple):
    state: State
    reason: str
    # The name under which `status` counts it.
    kind: MissKind
    hint: str | None = None
    # Whether the source loads faster with the options that an artifact gets.
    has_faster_options: bool = False
