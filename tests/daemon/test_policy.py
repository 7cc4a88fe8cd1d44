import pytest
from msgspec.structs import replace

from ortcache.daemon.policy import Action, next_step
from ortcache.store.records import TRIED, Artifact, Failure, Model, StoredFile, Want, graph_file

MODEL = Model("/m", (), True, "s", "w", "m", "l")
WANT = Want("plan", ("key",))
FILES = dict.fromkeys((graph_file("m"), TRIED), StoredFile(1, ""))
STORED = Artifact("key", "folder", "graph", "CPU", FILES, 1, 0)
UNCHECKED = replace(STORED, files={graph_file("m"): StoredFile(1, "")})
FAILED, RESTED = Failure("key", "why", 0), Failure("key artifact", "why", 0)
YOUNG = replace(MODEL, trusted=False)
EVICTED = replace(WANT, cause=("evicted", ""))


@pytest.mark.parametrize(
    ("model", "want", "artifact", "failure", "facts", "action", "shown"),
    [
        (None, WANT, STORED, None, {}, Action.READ, "pending"),
        (None, Want(refusal=("bypassed", "why")), None, None, {}, Action.REFUSE, "bypassed"),
        (replace(MODEL, problem="why"), WANT, STORED, None, {}, Action.REFUSE, "invalid"),
        (
            replace(MODEL, problem="why", traits=("unfinished",)),
            WANT,
            None,
            None,
            {},
            Action.REFUSE,
            "pending",
        ),
        (MODEL, WANT, STORED, None, {}, Action.HIT, "ready"),
        (YOUNG, WANT, STORED, FAILED, {"building": True}, Action.HIT, "ready"),
        (MODEL, WANT, STORED, RESTED, {}, Action.REFUSE, "failed"),
        (MODEL, WANT, STORED, None, {"intact": False}, Action.RESTAMP, "ready"),
        (replace(MODEL, metadata="n"), WANT, STORED, None, {}, Action.RESTAMP, "pending"),
        (replace(MODEL, metadata="n"), WANT, STORED, FAILED, {}, Action.REFUSE, "failed"),
        (MODEL, WANT, STORED, None, {"doubted": True}, Action.BUILD, "ready"),
        (MODEL, EVICTED, UNCHECKED, None, {}, Action.BUILD, "ready"),
        (MODEL, WANT, None, None, {}, Action.BUILD, "pending"),
        (MODEL, WANT, None, None, {"building": True}, Action.WAIT, "pending"),
        (MODEL, WANT, None, FAILED, {"asked": True}, Action.REFUSE, "failed"),
        (YOUNG, WANT, None, None, {}, Action.SETTLE, "pending"),
        (replace(YOUNG, traits=("writing",)), WANT, None, None, {}, Action.REFUSE, "pending"),
        (MODEL, EVICTED, None, None, {}, Action.REFUSE, "evicted"),
        (MODEL, EVICTED, None, None, {"asked": True}, Action.BUILD, "pending"),
    ],
)
def test_next_step(model, want, artifact, failure, facts, action, shown):
    assert next_step(model, want, artifact, failure, **facts)[:2] == (action, shown)
