import pytest
from msgspec.structs import replace

from ortcache.daemon.policy import Action, next_step
from ortcache.store.records import (
    TRIED,
    Artifact,
    Failure,
    Model,
    StoredFile,
    Subscription,
    graph_file,
)

MODEL = Model("/m", (), True, "s", "w", "m", "l")
NEEDED = Subscription("plan", ("key",))
FILES = dict.fromkeys((graph_file("m"), TRIED), StoredFile(1, ""))
STORED = Artifact("key", "folder", "graph", "CPU", FILES, 1, 0)
UNCHECKED = replace(STORED, files={graph_file("m"): StoredFile(1, "")})
FAILED, QUARANTINE = Failure("key", "why", 0), Failure("key artifact", "why", 0)
YOUNG = replace(MODEL, trusted=False)
EVICTED = replace(NEEDED, cause=("evicted", ""))


@pytest.mark.parametrize(
    ("model", "subscription", "artifact", "failure", "facts", "action", "shown"),
    [
        (None, NEEDED, STORED, None, {}, Action.READ, "pending"),
        (
            None,
            Subscription(refusal=("bypassed", "why")),
            None,
            None,
            {},
            Action.REFUSE,
            "bypassed",
        ),
        (replace(MODEL, problem="why"), NEEDED, STORED, None, {}, Action.REFUSE, "invalid"),
        (
            replace(MODEL, problem="why", traits=("unfinished",)),
            NEEDED,
            None,
            None,
            {},
            Action.REFUSE,
            "pending",
        ),
        (MODEL, NEEDED, STORED, None, {}, Action.HIT, "ready"),
        (YOUNG, NEEDED, STORED, FAILED, {"is_building": True}, Action.HIT, "ready"),
        (MODEL, NEEDED, STORED, None, {"quarantine": QUARANTINE}, Action.REFUSE, "failed"),
        (MODEL, NEEDED, STORED, None, {"is_intact": False}, Action.RESTAMP, "ready"),
        (replace(MODEL, metadata="n"), NEEDED, STORED, None, {}, Action.RESTAMP, "pending"),
        (replace(MODEL, metadata="n"), NEEDED, STORED, FAILED, {}, Action.REFUSE, "failed"),
        (MODEL, NEEDED, STORED, None, {"is_suspect": True}, Action.BUILD, "ready"),
        (MODEL, EVICTED, UNCHECKED, None, {}, Action.BUILD, "ready"),
        (MODEL, NEEDED, None, None, {}, Action.BUILD, "pending"),
        (MODEL, NEEDED, None, None, {"is_building": True}, Action.WAIT, "pending"),
        (MODEL, NEEDED, None, FAILED, {"may_undo_eviction": True}, Action.REFUSE, "failed"),
        (YOUNG, NEEDED, None, None, {}, Action.SETTLE, "pending"),
        (replace(YOUNG, traits=("writing",)), NEEDED, None, None, {}, Action.REFUSE, "pending"),
        (MODEL, EVICTED, None, None, {}, Action.REFUSE, "evicted"),
        (MODEL, EVICTED, None, None, {"may_undo_eviction": True}, Action.BUILD, "pending"),
    ],
)
def test_next_step(model, subscription, artifact, failure, facts, action, shown):
    assert next_step(model, subscription, artifact, failure=failure, **facts)[:2] == (action, shown)
