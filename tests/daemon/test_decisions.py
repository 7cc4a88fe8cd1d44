"""Tables for the pure decisions: is it worth building, and how long does this caller wait?"""

import math
from functools import partial
from types import SimpleNamespace

import pytest

from ortcache._common.signature import COARSE_TICK_SECONDS
from ortcache.daemon import benefit, policy, waiting
from ortcache.daemon.answers import Miss
from ortcache.daemon.failures import FailureKey
from ortcache.daemon.waiting import Choice, Waiter
from ortcache.store.records import Model, Subscription, Use

INF = math.inf
SLOW, DEVICE = {"is_slow": True}, {"needs_device": True}
RUNNING = {"is_running": True}


@pytest.mark.parametrize(
    ("wait", "caller", "now", "build", "choice", "outcome", "is_urgent"),
    [
        # An explicit wait is what it says.
        (True, {}, 99, {}, Choice.JOIN, INF, True),
        (3.0, {}, 1, {}, Choice.JOIN, 3, True),
        (3.0, {}, 3, RUNNING, Choice.QUEUE, "being built, because it is new", False),
        (False, SLOW, 0, {}, Choice.QUEUE, "being built", False),
        # By default only a compile is waited for, and not in a long queue.
        (None, {}, 0, {}, Choice.QUEUE, "being built", False),
        (None, SLOW, 0, {}, Choice.JOIN, waiting.QUEUE_SECONDS, True),
        (None, SLOW, waiting.QUEUE_SECONDS, {}, Choice.QUEUE, "queued behind others", True),
        (None, SLOW, 99, RUNNING, Choice.JOIN, INF, True),
        # Everybody waits briefly for the trial of a stored artifact.
        (False, {}, 0, {"is_check": True}, Choice.JOIN, waiting.SHORT_WAIT_SECONDS, True),
        (False, {}, 2, {"is_check": True}, Choice.QUEUE, "being checked", False),
        # A file that was just written.
        (True, {}, 0, {"must_settle": True}, Choice.SLEEP, COARSE_TICK_SECONDS, False),
        (False, {}, 0, {"must_settle": True}, Choice.LEAVE, "a moment ago", False),
        # The app and the build need the same device.
        (None, DEVICE, 0, {}, Choice.QUEUE, "being built", False),
        (None, DEVICE, 0, RUNNING, Choice.JOIN, INF, True),
        (False, DEVICE, 0, RUNNING, Choice.CANCEL, "once the app has closed it", False),
        (3.0, DEVICE, 0, RUNNING, Choice.JOIN, 3, True),
        (False, DEVICE | SLOW, 0, RUNNING, Choice.QUEUE, "being built", False),
        (False, DEVICE, 0, RUNNING | {"has_waiters": True}, Choice.QUEUE, "being built", False),
    ],
)
def test_waiting_for_a_build(wait, caller, now, build, choice, outcome, is_urgent):
    decision = waiting.for_build(Waiter(wait, started=0, **caller), now, cause="it is new", **build)
    assert (decision.choice, decision.is_urgent) == (choice, is_urgent)
    if isinstance(outcome, str):
        assert outcome in decision.miss.reason
    else:
        assert (decision.miss, decision.until) == (None, outcome)


@pytest.mark.parametrize(
    ("wait", "caller", "until"),
    [(False, {}, 12), (None, {}, 12), (0.5, {}, 12), (9.0, {}, 19), (None, SLOW, INF)],
)
def test_waiting_for_a_short_task(wait, caller, until):
    waiter = Waiter(wait, started=10, **caller)
    assert waiting.for_short_task(waiter, 11, "reading")[:3] == (Choice.JOIN, None, until)
    assert waiting.for_short_task(waiter, until, "reading").miss.kind == "reading"


def plan(is_slow=False, recipe=None, accelerated=False, library=None):
    return SimpleNamespace(
        id="plan",
        is_slow=is_slow,
        ask=SimpleNamespace(recipe=recipe),
        description=SimpleNamespace(accelerated=accelerated),
        runtime=SimpleNamespace(library=library),
    )


IMPLICIT = Subscription("plan", asked=1, implicit_size=400)


@pytest.mark.parametrize(
    ("plan", "subscriptions", "facts", "expected"),
    [
        (plan(), {}, {}, True),
        (None, {}, {}, False),
        (plan(is_slow=True), {}, {}, False),
        (plan(recipe="fast"), {}, {}, False),
        (plan(), {}, {"min_saving": 0}, False),
        (plan(), {"ours": Subscription()}, {}, False),
        (plan(), {"other": Subscription("plan")}, {}, False),
        (plan(), {"other": Subscription("another plan")}, {}, True),
        (plan(), {"ours": IMPLICIT}, {"size": 100}, False),
        (plan(), {"ours": IMPLICIT}, {"size": 99}, True),
        (plan(), {"ours": IMPLICIT}, {"size": None}, False),
        (plan(), {}, {"vanished_sizes": [100]}, False),
        (plan(), {}, {"vanished_sizes": [101]}, True),
    ],
)
def test_needs_measuring(plan, subscriptions, facts, expected):
    facts = {"size": 100, "min_saving": 0.02} | facts
    assert benefit.needs_measuring(plan, "ours", subscriptions, **facts) is expected


@pytest.mark.parametrize(
    ("size", "plain", "expected"), [(10**6, 1, True), (10**6, 0.01, False), (2 * 10**6, 1, False)]
)
def test_resembles_stored(size, plain, expected):
    stored = [Use("key", source_size=10**6 + benefit.NEAR_BYTES, plain=plain)]
    assert benefit.resembles_stored(size, stored, min_saving=0.02) is expected


@pytest.mark.parametrize(
    ("plan", "asked", "saving", "expected"),
    [
        (plan(), 1, 0, True),
        (plan(), 0, 1, True),
        (plan(), 0, 0, False),
        (plan(accelerated=True), 1, 1, False),
        (plan(recipe="fast"), 1, 1, False),
        (plan(library="libonnxruntime.so"), 1, 1, True),
    ],
)
def test_deserves_ready_record(plan, asked, saving, expected):
    subscription = Subscription(asked=asked)
    found = benefit.deserves_ready_record(plan, subscription, saving=saving, min_saving=0.02)
    assert found is expected


@pytest.mark.parametrize(
    ("seconds", "facts", "reason"),
    [
        (None, {}, None),
        (1, {}, None),
        (0.001, {}, "min_saving"),
        (1, {"cap": 199}, "max_size"),
        (1, {"spare": 299}, "min_free"),
    ],
)
def test_refuse_copy(seconds, facts, reason):
    facts = {"min_saving": 0.02, "cap": 200, "spare": 300} | facts
    found = benefit.refuse_copy(100, seconds, **facts)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("subscriptions", "has_artifact", "now", "expected"),
    [
        ([], False, 60, True),
        ([], False, 61, False),
        ([Subscription()], True, 10**9, True),
        ([Subscription()], False, 3600, True),
        ([Subscription()], False, 10**5, False),
        ([Subscription(cause=policy.EVICTED)], False, 1, False),
    ],
)
def test_keeps_copy(subscriptions, has_artifact, now, expected):
    facts = {"has_artifact": has_artifact, "written": 0, "now": now}
    keeps = partial(benefit.keeps_copy, subscriptions, **facts)
    assert keeps(fits=True, is_being_built=False) is expected
    assert keeps(fits=False, is_being_built=False) is has_artifact
    assert keeps(fits=True, is_being_built=True)


@pytest.mark.parametrize(
    ("refusal", "defect", "is_explicit", "expected"),
    [
        (None, None, False, None),
        (("bypassed", "why"), None, True, ("bypassed", "why", "bypassed", "hint")),
        (None, "defect", False, ("failed", "defect", "failed", None)),
        (None, "defect", True, None),
    ],
)
def test_refuse_configuration(refusal, defect, is_explicit, expected):
    assert (expected and Miss(*expected)) == policy.refuse_configuration(
        refusal=refusal, hint="hint", defect=defect, is_explicit=is_explicit
    )


@pytest.mark.parametrize(
    ("facts", "kind"),
    [
        ({}, None),
        ({"is_stopping": True}, "bypassed"),
        ({"rounds": policy.MAX_ROUNDS}, "changing"),
        ({"download_problem": "why"}, "failed"),
    ],
)
def test_give_up(facts, kind):
    miss = policy.give_up(**{"is_stopping": False, "rounds": 3, "download_problem": None} | facts)
    assert (miss and miss.kind) == kind


@pytest.mark.parametrize(
    ("scope", "stored"),
    [
        ("key", "k"),
        ("artifact", "k artifact"),
        ("toolchain", "k ask"),
        ("content", "k 6f1148b1c2ce50d0"),
    ],
)
def test_failure_keys_are_stored_as_earlier_releases_stored_them(scope, stored):
    key = FailureKey.of(scope, "k", Model("/m", (), True, "s", "w", "m", "l"), "ask")
    assert (str(key), FailureKey.parse(stored)) == (stored, key)
