"""Trial runs, which check that an artifact computes the same results as its source model.

``session.py`` loads this module under the app's interpreter, so it may use only numpy, which
onnxruntime needs too.

A model does not say which input values are valid. So several cases of seeded inputs are tried, and
each one that runs on the source model counts. The source's results are passed to the artifact's
worker as a digest and a sample of each output. The two sessions therefore never need memory or a
device at the same time.
"""

from __future__ import annotations

import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.random  # numpy would import it on use, when the app may have deleted its environment

# Each case gives the size of free dimensions, the value of boolean inputs, and how the other inputs
# are filled. Ones suit most models, since they are valid lengths, masks and indices. Zeros turn off
# the noise of a generative model. Detectors need multiples of 32, but other models are slow at that
# size, so it comes last.
CASES = (
    (1, False, "seeded"),
    (3, True, "seeded"),
    (8, False, "signed"),
    (1, True, "signed"),
    (2, False, "ones"),
    (2, True, "ones"),
    (2, False, "zeros"),
    (8, False, "ones"),
    (32, False, "ones"),
    (32, True, "ones"),
)
# Generated inputs can make a model allocate any amount, as a speed of zero does in a speech model.
MAX_RUN_BYTES = 2 << 30
MAX_INPUT_ELEMENTS = 1 << 26
SAMPLE_VALUES = 256
# A model with random operators is run up to this many times. An output that stays the same in all
# of those runs is compared as a deterministic one.
RANDOM_REPEATS = 10
# The source model is not run again after this time, so a slow one runs only twice.
REPEAT_SECONDS = 0.1
# An artifact may differ by this multiple of the difference between two runs of the source, because
# two runs give only a rough estimate.
SPREAD_FACTOR = 4
# As floats, these bytes are huge numbers of either sign, which no rounding error resembles.
GARBAGE = (0x55, 0xD5)
# A value that changes with the garbage by more than this share of its size is undefined.
UNDEFINED_SHARE = 1e-3

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
Case = tuple[int, bool, str]
Result = dict[str, Any]


class NoInput(Exception):
    """No value can be made for an input."""


def cases(session: Any) -> list[Case]:
    """Return the cases that give this session distinct inputs."""
    inputs = session.get_inputs()
    has_free_sizes = any(
        "seq" in v.type or not all(isinstance(d, int) for d in v.shape) for v in inputs
    )
    has_booleans = any("bool" in v.type for v in inputs)
    fitted = (
        (size if has_free_sizes else 1, flag and has_booleans, fill) for size, flag, fill in CASES
    )
    return list(dict.fromkeys(fitted))


def observe(session: Any, run_options: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Run the source model on one case. Return its results, and how much they vary.

    The results are None if even their number varies. If the run fails, return the ``problem``.
    """
    started = time.monotonic()
    try:
        feed = _feed(session, *job["case"])
        results = _run(session, feed, run_options, job["seconds"])
        seconds = time.monotonic() - started
        for _ in range(RANDOM_REPEATS if job["random"] else 1):
            again = _run(session, feed, run_options, job["seconds"])
            if len(again) != len(results):
                return {"results": None, "seconds": seconds}
            for first, other in zip(results, again, strict=True):
                if first["digest"] != other["digest"]:
                    first["spread"] = math.inf if job["random"] else _distance(first, other)
            is_late = time.monotonic() - started > REPEAT_SECONDS
            if is_late or all("spread" in result for result in results):
                break
    except Exception as error:
        return {"problem": str(error) or repr(error)}
    return {"results": results, "seconds": seconds}


def compare(session: Any, run_options: Any, job: dict[str, Any]) -> str | None:
    """Run the artifact on one case, and describe how it differs from ``observe``'s results.

    Return None if it agrees.
    """
    expected, feed = job["results"], _feed(session, *job["case"])
    seen = []
    for _ in range(RANDOM_REPEATS if job["random"] else 1):
        results = _run(session, feed, run_options, job["seconds"])
        if expected is None:
            return None
        if len(results) != len(expected):
            return f"it gives {len(results)} results, and the model {len(expected)}"
        seen.append(results)
        differing = [
            want["name"]
            for want, *got in zip(expected, *seen, strict=True)
            if len({one["digest"] for one in got}) == 1 and not _agrees(want, got[0], job)
        ]
        if not differing:
            return None
    return f"its output {differing[0]!r} differs from the model's"


def find_undefined(
    session: Any, run_options: Any, job: dict[str, Any], fill: Callable[[int | None], None]
) -> list[Result] | None:
    """Return ``observe``'s results, with the values that vary between plain sessions marked.

    A kernel may leave part of its output unwritten, as GroupQueryAttention does at padded
    positions. Two runs of one session often find the same garbage there. ``fill`` sets what new
    memory holds.
    """
    expected: list[Result] | None = job["results"]
    for byte in GARBAGE if expected else ():
        feed = _feed(session, *job["case"])
        fill(byte)
        try:
            results = _run(session, feed, run_options, job["seconds"])
        finally:
            fill(None)
        for want, got in zip(expected or (), results, strict=False):
            if want["digest"] != got["digest"] and want["shape"] == got["shape"]:
                pairs = enumerate(zip(want["sample"], got["sample"], strict=True))
                changed = {at for at, (x, y) in pairs if not _is_close(x, y)}
                want["undefined"] = sorted(changed.union(want.get("undefined", ())))
                want["spread"] = max(want.get("spread", 0), _distance(want, got))
    return expected


def _is_close(x: float, y: float) -> bool:
    return repr(x) == repr(y) or math.isclose(x, y, rel_tol=UNDEFINED_SHARE)


def _agrees(want: Result, got: Result, job: dict[str, Any]) -> bool:
    """Whether two results are equal, or within the variation that the model or provider shows."""
    if want["digest"] == got["digest"]:
        return True
    # A provider that picks its kernels anew in each session rounds differently in each.
    scale = max((abs(value) for value in want["sample"] if math.isfinite(value)), default=0)
    allowed = max(SPREAD_FACTOR * want.get("spread", 0), job["rounding"] * scale)
    may_vary = "spread" in want or job["rounding"]
    return bool(may_vary and want["dtype"] == got["dtype"] and _distance(want, got) <= allowed)


def _distance(a: Result, b: Result) -> float:
    """Return the largest difference between the samples, but for ``a``'s undefined values."""
    if a["shape"] != b["shape"]:
        return math.inf
    pairs, undefined = zip(a["sample"], b["sample"], strict=True), a.get("undefined", ())
    unequal = [
        (x, y) for at, (x, y) in enumerate(pairs) if repr(x) != repr(y) and at not in undefined
    ]
    gaps = [math.inf if math.isnan(x - y) else abs(x - y) for x, y in unequal]
    return float(max(gaps, default=0.0))


@contextmanager
def _time_limit(run_options: Any, seconds: float) -> Iterator[None]:
    """Stop a run after ``seconds``. ORT checks between nodes, even in an endless loop."""
    run_options.terminate = False
    timer = threading.Timer(seconds, setattr, (run_options, "terminate", True))
    timer.start()
    try:
        yield
    except Exception:
        if run_options.terminate:
            raise TimeoutError(f"the run did not end within {seconds:.3g} s") from None
        raise
    finally:
        timer.cancel()
        timer.join()


def _feed(session: Any, size: int, flag: bool, fill: str) -> dict[str, Any]:
    rng = np.random.RandomState(size)  # its sequence is the same in every numpy
    return {
        v.name: _value(v.type, v.shape, size=size, flag=flag, fill=fill, rng=rng)
        for v in session.get_inputs()
    }


def _value(kind: str, declared: list[Any], *, size: int, flag: bool, fill: str, rng: Any) -> Any:
    """Generate an input of the ONNX type ``kind``, such as "tensor(float)"."""
    container, _, inner = kind.partition("(")
    inner = inner[:-1]
    if container == "optional":
        return _value(inner, declared, size=size, flag=flag, fill=fill, rng=rng)
    if container == "seq":
        return [
            _value(inner, declared or [None], size=size, flag=flag, fill=fill, rng=rng)
            for _ in range(size)
        ]
    shape = [d if isinstance(d, int) and d >= 0 else size for d in declared]
    if math.prod(shape) > MAX_INPUT_ELEMENTS:
        raise NoInput(f"an input of shape {shape} is too large")
    try:
        if container != "tensor" or "bfloat" in inner or "float8" in inner:
            raise TypeError
        dtype = np.dtype(_DTYPES.get(inner, inner))
    except TypeError:
        raise NoInput(f"numpy has no value for an input of type {kind}") from None
    if dtype.kind == "b":
        return np.full(shape, flag)
    if dtype.kind == "O":
        return np.full(shape, "word", object)
    if fill in ("ones", "zeros"):
        # Only floats become zeros. An integer may be a length, which must not be zero.
        return np.full(shape, fill == "ones" or dtype.kind != "f", dtype)
    if dtype.kind == "f":
        return np.asarray(rng.uniform(-1 if fill == "signed" else 0.5, 1.5, shape), dtype)
    if dtype.itemsize == 1:  # bytes are data, such as pixels
        low, high = 1, 100
    elif len(shape) > 1 and size > 1:  # wider integers are indices or masks, so keep them small
        low, high = 0, 2
    else:  # this may be a length, which must not be zero
        low, high = 1, 2
    return np.asarray(rng.randint(low, high, shape), dtype)


def _run(session: Any, feed: dict[str, Any], run_options: Any, seconds: float) -> list[Result]:
    with _time_limit(run_options, seconds):
        outputs = zip(session.get_outputs(), session.run(None, feed, run_options), strict=True)
    return [_result(output.name, part) for output, value in outputs for part in _arrays(value)]


def _arrays(value: Any) -> Iterator[Any]:
    """Yield every array in an output, which may be a sequence, a map or a sparse tensor."""
    if isinstance(value, list):
        for item in value:
            yield from _arrays(item)
    elif isinstance(value, dict):
        yield from (np.array(part) for part in zip(*sorted(value.items()), strict=True))
    elif hasattr(value, "dense_shape"):
        yield value.values()
    elif value is not None:
        yield np.asarray(value)


def _result(name: str, array: Any) -> Result:
    """Summarize an array by its type, its shape, a digest and an evenly spaced sample."""
    is_number = array.dtype.kind in "biuf"
    flat: Any = np.ascontiguousarray(array).reshape(-1)
    digest = hashlib.sha256(repr((array.shape, array.dtype.str)).encode())
    digest.update(flat.view(np.uint8) if is_number else repr(flat.tolist()).encode())
    sample = flat[:: len(flat) // SAMPLE_VALUES + 1].astype(float).tolist() if is_number else []
    return {
        "name": name,
        "dtype": array.dtype.str,
        "shape": list(array.shape),
        "digest": digest.hexdigest(),
        "sample": sample,
    }
