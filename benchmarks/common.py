"""What the benchmarks share. Each compares its contenders side by side, in turns, in one run."""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from tests.support.harness import Cache, download, run, until

Skipped = pytest.skip.Exception
MODELS = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "Whisper": ("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"),
    "Kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


def real_models(*names: str) -> Iterator[tuple[str, Path]]:
    for name in names or MODELS:
        try:
            yield name, download(*MODELS[name])
        except Skipped as reason:
            print(f"left out: {reason}")


@contextlib.contextmanager
def scratch() -> Iterator[tuple[Cache, Path]]:
    with tempfile.TemporaryDirectory(prefix="ortcache-bench-") as folder:
        cache = Cache(Path(folder, "cache"), Path(folder, "config.toml"))
        with contextlib.closing(cache), cache.current():
            yield cache, Path(folder)


def quiet(cache: Cache) -> None:
    """Wait until the daemon has built and timed all, and its workers have ended."""
    for _ in "twice":
        time.sleep(1.2)
        until(lambda: cache.call("status", limit=0)["builds"] == {"running": [], "queued": 0}, 900)
        until(lambda: not cache.workers(), 900)
    if hasattr(os, "sync"):
        os.sync()


def whole(*command: object, **how: Any) -> float:
    """The seconds that a command takes, from its start to its end."""
    words = list(map(str, command))
    return timed(lambda: subprocess.run(words, stdout=subprocess.DEVNULL, check=True, **how))


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(rounds: int, **contenders: Callable[[], float]) -> dict[str, float]:
    """The median of each, after one round that warms the page cache."""
    results = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(r[name] for r in results[1:]) for name in contenders}


def script(python: str, name: str, job: dict[str, Any], under: Sequence[str] = ()) -> Any:
    """Run one of the scripts beside this file in a fresh process, with the job's ``env``."""
    file = Path(__file__).with_name(name)
    done = run(*under, python, "-P", file, json.dumps(job), env=job.get("env"))
    return json.loads(done.stdout.splitlines()[-1])


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 2}f}"


def change(plain: float, cached: float) -> str:
    return f"{ms(plain)} → {ms(cached)}"
