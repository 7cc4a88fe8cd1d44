"""Milliseconds to create a CPU session from each form of a model, with its private MB in brackets.

*External data* is the source with its weights in a separate file, which shows the gain from memory
mapping alone. The next two are what ORT writes to `optimized_model_filepath`, with no other option.
They are loaded with optimization turned off. "Fails" means that ORT cannot save or run that file.
"""

import sys
from pathlib import Path
from typing import Any

import onnx

from benchmarks.common import ms, quiet, real_models, scratch, script
from benchmarks.loading import compare
from benchmarks.results import row, table
from tests.support.harness import cli, run

ROUNDS = 5
CPU = [["CPUExecutionProvider", {}]]
SAVE = """import sys, onnxruntime
options = onnxruntime.SessionOptions()
options.optimized_model_filepath = sys.argv[2]
onnxruntime.InferenceSession(sys.argv[1], options)"""
UNOPTIMIZED = {
    "session_options": {"graph_optimization_level": 0},
    "config_entries": {},
    "dimensions": {},
    "denotations": {},
    "providers": [],
    "provider_options": [],
}
COLUMNS = {
    "plain": "Plain",
    "external": "External data",
    "onnx": "Optimized `.onnx`",
    "ort": "`.ort`",
    "hit": "Hit",
}


def saved_by_ort(source: Path, file: Path) -> dict[str, Any] | None:
    """Return the job that loads the saved file, or None if ORT cannot save or run it."""
    job = {"path": str(file), "providers": CPU, "load_options": UNOPTIMIZED}
    try:
        run(sys.executable, "-c", SAVE, source, file)
        script(sys.executable, "load_once.py", job)
    except AssertionError as error:
        print(f"{file.name}: {str(error).strip().splitlines()[-1]}")
        return None
    return job


def main() -> None:
    table("Model", *COLUMNS.values())
    for name, path in real_models():
        with scratch() as (cache, folder):
            external = folder / "external.onnx"
            onnx.save(onnx.load(path), external, save_as_external_data=True, location="data")
            jobs = {
                "plain": {"path": str(path)},
                "external": {"path": str(external)},
                "hit": {"path": str(path), "cached": True},
            }
            for form in ("onnx", "ort"):
                if job := saved_by_ort(path, folder / f"optimized.{form}"):
                    jobs[form] = job
            cli("build", path)
            quiet(cache)
            found = compare(sys.executable, ROUNDS, CPU, **jobs)
        cells = {
            one: f"{ms(found[one]['load'])} ({found[one]['memory'] / 1e3:.0f})" for one in jobs
        }
        row(name, *(cells.get(column, "fails") for column in COLUMNS))
