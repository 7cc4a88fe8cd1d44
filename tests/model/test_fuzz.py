"""The wire scanner against protobuf's own parser, on damaged models."""

import random

import onnx
import pytest
from google.protobuf.message import DecodeError

from ortcache.model import ModelError, errors, inspect, ranges, traversal, wire
from ortcache.model.comparison import diff
from ortcache.model.files import Files
from tests.support import generator
from tests.support.graphs import dense
from tests.support.harness import LONG

ROUNDS = 200_000 if LONG else 3000


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    monkeypatch.setattr(wire, "MIN_PAYLOAD_BYTES", 32)
    monkeypatch.setattr(wire, "_WINDOW_BYTES", 48)
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 1024)


def check(data, path):
    """Return whether protobuf takes the bytes."""
    path.write_bytes(data)
    try:
        expected = onnx.ModelProto.FromString(data)
    except DecodeError:
        expected = None
    try:
        with Files(path) as files:
            skeleton = wire.scan(files.model())
    except ModelError:
        assert expected is None or errors.recognize(data[:64])
        return False
    assert expected is not None
    for tensor in traversal.tensors(skeleton.model):
        if tensor.raw_data.startswith(wire.MARKER):
            at = skeleton.payloads[int.from_bytes(tensor.raw_data[-8:], "little")]
            tensor.ClearField("raw_data")
            tensor.MergeFromString(
                wire._header(at.field, at.length) + data[at.offset : at.offset + at.length]
            )
    assert skeleton.model.SerializeToString() == expected.SerializeToString()
    try:
        inspect(path)
    except ModelError:
        return True
    assert diff(path, path).equivalent
    return True


def damaged(data, rng, others):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(data) or 1)
        how = rng.randrange(8)
        if how < 3:
            data[at : at + 1] = bytes(
                [rng.choice((rng.randrange(256), 0, 0x80, 0xFF, 0x4A, 0x22, 0x0B, 0x0C))]
            )
        elif how < 5 and data:
            data[at] ^= 1 << rng.randrange(8)
        elif how == 5:
            del data[at : at + rng.choice((1, 5, len(data)))]
        elif how == 6:
            other = rng.choice(others)
            start = rng.randrange(len(other))
            data[at : at + 12] = other[start : start + 12]
        else:
            data += rng.choice(others)
    return bytes(data)


def test_scanner_agrees_with_protobuf(tmp_path, monkeypatch):
    monkeypatch.setattr("ortcache.host.TICK_SECONDS", 0)
    rng, seeds = random.Random(1), []
    while len(seeds) < 20:
        made = generator.Generator(rng).model()
        for rewrite_ in rng.sample(generator.REWRITES[1:], 3):
            rewrite_(made, rng)
        seeds += [made.SerializeToString()] * (made.ByteSize() < 3000)
    parsed = sum(
        check(damaged(rng.choice(seeds), rng, seeds), tmp_path / "m.onnx") for _ in range(ROUNDS)
    )
    print(f"\n{ROUNDS} damaged models, of which {parsed} parse")
    assert ROUNDS / 10 < parsed < ROUNDS * 0.9


def field(number, payload):
    return wire._header(number, len(payload)) + payload


FLOATS, OTHERS = field(4, bytes(64)), field(4, b"\1" * 64)
TENSOR = b"\x08\x10\x10\x01" + field(8, b"w")


@pytest.mark.parametrize(
    "graph",
    [
        field(5, TENSOR + field(9, bytes(64)) + field(9, b"\1" * 64)),
        field(5, TENSOR + FLOATS + OTHERS),
        field(5, TENSOR + FLOATS + b"\x25abcd"),
        field(5, TENSOR + field(4, bytes(63))),
        field(5, TENSOR + b"\xa3\x06" + field(9, bytes(64)) + b"\xa4\x06"),
        field(5, TENSOR + b"\xca\x80\x00\xc0\x80\x00" + bytes(64)),
        field(1, field(5, field(5, TENSOR + field(9, bytes(64))) + field(5, OTHERS))),
    ],
    ids=["two raw", "two packed", "packed and single", "ragged", "group", "long varints", "merged"],
)
def test_unusual_encodings(graph, tmp_path):
    parses = check(dense().SerializeToString() + field(7, graph), tmp_path / "m.onnx")
    assert parses == (field(4, bytes(63)) not in graph)
