"""Milliseconds for unmodified programs from start to exit, plain and under `ortcache run`.

Each has one short input, except for the long text of 40 sentences. The server is timed until its
four MiniLM workers have answered. Its memory is the sum of its processes' proportional set sizes,
the daemon's included. A bypassed program has only models that load too quickly to be built.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import MODELS, in_turns, ms, quiet, scratch, whole
from benchmarks.results import bar, figure, row, table, target
from tests.support.harness import ORTCACHE, cli, download, tool

ROUNDS = 15
# Where there is nothing to gain, the difference is far below the noise of one run.
ROUNDS_WITH_NO_HIT = 101
RUN = (ORTCACHE, "run", "--")
KOKORO = """import sys, kokoro_onnx
kokoro_onnx.Kokoro(*sys.argv[1:]).create("Hello.", "voice")"""
FASTEMBED = """import sys, fastembed
name = "sentence-transformers/all-MiniLM-L6-v2"
embedder = fastembed.TextEmbedding(name, sys.argv[1], specific_model_path=sys.argv[1])
list(embedder.embed(["Hello."]))"""
VAD = """import numpy
from faster_whisper import vad
vad.get_speech_timestamps(numpy.zeros(16000, "f"))"""
MAGIKA = "import magika; magika.Magika().identify_bytes(b'def main(): return 1')"
LONG_TEXT = "This sentence is spoken many times. " * 40
SERVER = """import multiprocessing, sys

def worker(path, ready, stop):
    import numpy, onnxruntime
    session = onnxruntime.InferenceSession(path)
    session.run(None, {v.name: numpy.ones((1, 16), "i8") for v in session.get_inputs()})
    ready.wait()
    stop.wait()

ready, stop = multiprocessing.Barrier(5), multiprocessing.Event()
for _ in range(4):
    multiprocessing.Process(target=worker, args=(sys.argv[1], ready, stop)).start()
ready.wait()
print(flush=True)
sys.stdin.read()
stop.set()"""


def programs(folder: Path) -> dict[str, list[object]]:
    voice = download(*MODELS["Piper"])
    download(MODELS["Piper"][0], MODELS["Piper"][1] + ".json")
    np.savez(folder / "voices.npz", voice=np.full((510, 1, 256), 0.1, np.float32))
    (embedder := folder / "embedder").mkdir()
    (embedder / "model.onnx").symlink_to(download(*MODELS["MiniLM"]))
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        (embedder / f"{name}.json").symlink_to(download(MODELS["MiniLM"][0], f"{name}.json"))
    apps = tool("apps")
    piper: list[object] = [tool("piper"), "-m", "piper", "-m", voice, "-f", folder / "a.wav", "--"]
    return {
        "Piper, one word": [*piper, "Hello."],
        "Piper, a long text": [*piper, LONG_TEXT],
        "kokoro-onnx": [apps, "-c", KOKORO, download(*MODELS["Kokoro"]), folder / "voices.npz"],
        "fastembed": [apps, "-c", FASTEMBED, embedder],
        "faster-whisper's VAD": [apps, "-c", VAD],
        "Magika": [apps, "-c", MAGIKA],
    }


def serve(command: Sequence[object], others: Sequence[psutil.Process], memory: list[int]) -> float:
    """The seconds until all four workers have answered. Shared pages count once."""
    started = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), **pipes) as server:
        assert server.stdout.readline()
        seconds, first = time.perf_counter() - started, psutil.Process(server.pid)
        processes = (first, *first.children(), *others)
        memory.append(sum(process.memory_full_info().pss for process in processes))
    return seconds


def main() -> None:
    found = {}
    table("Program", "Plain", "With ortcache", "Change", "State")
    with scratch() as (cache, folder):
        server = [sys.executable, "-c", SERVER, download(*MODELS["MiniLM"])]
        memory: dict[str, list[int]] = {"plain": [], "ours": []}
        for name, command in (programs(folder) | {"A server of four workers": server}).items():
            cli("run", "--wait", "--", *command, input="")
            quiet(cache)
            summary = cli("run", "--summary", "--", *command, input="").stderr.splitlines()
            states = {line.split()[1] for line in summary if line.startswith("ortcache:")}
            if command is server:
                plain = partial(serve, command, [], memory["plain"])
                ours = partial(
                    serve, [*RUN, *command], [psutil.Process(cache.pid())], memory["ours"]
                )
            else:
                plain, ours = (partial(whole, *under, *command) for under in ((), RUN))
            found[name] = in_turns(
                ROUNDS if "hit" in states else ROUNDS_WITH_NO_HIT, plain=plain, ours=ours
            )
            before, after = found[name].values()
            shown = ", ".join(sorted(states))
            row(name, ms(before), ms(after), f"{after / before - 1:+.0%}", shown)
            bar(name, before, after)
    slower = sum(r["ours"] > 1.03 * r["plain"] + 0.02 for r in found.values())
    target("Programs that take over 3% and 20 ms longer", slower, most=0)
    before, after = (statistics.median(memory[way]) / 1e6 for way in ("plain", "ours"))
    figure("The server's memory, plain", before, " MB")
    target("The server's memory with ortcache, against that", after / before, "×", most=1)
