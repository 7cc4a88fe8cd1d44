"""The types that the client builds its messages with are those that the daemon accepts."""

import pytest

from ortcache._common import messages
from ortcache.compiler import ask
from ortcache.daemon import messages as accepted


@pytest.mark.parametrize(
    ("sent", "struct"),
    [
        (messages.Ask, ask.Ask),
        (messages.Provider, ask.Provider),
        (messages.Runtime, ask.Runtime),
        (messages.LookupParams, accepted.OfModel),
        (messages.LoadedParams, accepted.Loaded),
        (messages.MissedParams, accepted.Missed),
        (messages.KeepParams, accepted.Keep),
    ],
    ids=lambda kind: kind.__name__,
)
def test_both_ends_have_the_same_fields(sent, struct):
    assert set(sent.__annotations__) == set(struct.__struct_fields__)
