"""Milliseconds to create a session in a fresh process of Windows' Python, under Wine 8.0.

File calls under Wine cost other amounts than on Windows. On Linux this benchmark needs what
`make test-windows` installs.
"""

import subprocess
import sys

import msgspec

from benchmarks import results
from benchmarks.common import ms, quiet, real_models, scratch
from benchmarks.loading import compare
from benchmarks.results import row, table, target
from tests.support.harness import ROOT, cli, missing, tool
from tests.support.systems import WINDOWS

ROUNDS = 5


def measure(models: dict[str, str]) -> None:
    table("Provider", "Model", "Plain", "Hit", "Speed-up", "Same bits")
    ways = {"CPU": (sys.executable, {}), "OpenVINO": (tool("openvino"), {"device_type": "CPU"})}
    with scratch() as (cache, _):
        for provider, (python, options) in ways.items():
            for name, path in models.items():
                given = (f"--option={key}={value}" for key, value in options.items())
                cli("build", path, "--python", python, "--provider", provider, *given)
                quiet(cache)
                jobs = {"plain": {"path": path}, "hit": {"path": path, "cached": True}}
                found = compare(python, ROUNDS, [[f"{provider}ExecutionProvider", options]], **jobs)
                plain, hit = (found[way]["load"] for way in jobs)
                row(provider, name, ms(plain), ms(hit), f"{plain / hit:.1f}", found["same"])
                if name == "Piper":
                    target(f"{provider}: speed-up of Piper", plain / hit, "×", least=3)


def main() -> None:
    models = {name: str(path) for name, path in real_models("MiniLM", "Piper")}
    python = ROOT / ".tools/windows/venv/Scripts/python.exe"
    if WINDOWS:
        measure(models)
    elif not python.exists():
        missing("Windows' Python is not installed; run `make test-windows`")
    else:
        named = (f"{name}=Z:{path}" for name, path in models.items())
        command = [ROOT / "scripts/wine.sh", python, "-m", "benchmarks.windows", *named]
        output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        *shown, last = output.decode().splitlines()
        print(*shown, sep="\n")
        section = msgspec.json.decode(last, type=results.Section)
        results.current.tables, results.current.figures = section.tables, section.figures


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    measure(dict(word.split("=", 1) for word in sys.argv[1:]))
    print(msgspec.json.encode(results.current).decode())
