"""Runs `tests/providers/app.py` with an execution provider, under that provider's interpreter.

The same tests run on the providers that work without hardware, and on any that `make providers`
names. Every session's results are compared with those of a plain session.
"""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from ortcache.compiler.providers import description_of
from ortcache.config.names import provider_name
from tests.support.harness import ORTCACHE, ROOT, run, tool

# The provider and options from `make providers ARGS="NAME [K=V]..."`, if any.
GIVEN = os.environ.get("ORTCACHE_TEST_PROVIDER", "").split()
NAMES = GIVEN[:1] or ["openvino", "qnn", "webgpu"]
QNN = {"backend_type": "htp", "htp_arch": "73", "soc_model": "60"}


@dataclass
class Provider:
    """An execution provider, with the interpreter and the variables that it needs."""

    name: str
    python: str
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    # On real hardware, two plain sessions may choose different kernels and round differently.
    tolerance: float = 0

    def command(self, steps, **job):
        job = {"provider": self.name, "options": self.options, "steps": steps, **job}
        app = ROOT / "tests/providers/app.py"
        return [ORTCACHE, "run", "--", self.python, str(app), json.dumps(job, default=str)]

    def run(self, *steps, env=None, **job):
        """Run the steps in one app, and return the checked result of each."""
        done = run(*self.command(steps, **job), env=self.env | (env or {}))
        lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        return [self.checked(found) | {"stderr": done.stderr} for found in lines]

    def session(self, path, env=None, **step):
        return self.run({"path": path, **step}, env=env)[0]

    def hit(self, path, wait=True, **step):
        found = self.session(path, wait=wait, **step)
        assert found["state"] == "hit", found["reason"]
        assert self.name in found["providers"]
        return found

    @contextlib.contextmanager
    def living(self, path, **step):
        """Run an app that keeps its session open until the block ends."""
        command = self.command([{"path": path, "keep": True, **step}])
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen(command, env=os.environ | self.env, text=True, **pipes) as app:
            yield self.checked(json.loads(next(one for one in app.stdout if one[0] == "{")))
        assert app.returncode == 0

    def checked(self, found):
        cached, plain = found["cached"], found["plain"]
        assert cached["shows"] == plain["shows"]
        assert cached["results"] == pytest.approx(
            plain["results"], rel=self.tolerance, abs=self.tolerance
        )
        return found

    def way(self):
        """Return the command-line arguments that select this provider."""
        options = (f"--option={name}={value}" for name, value in self.options.items())
        return ["--python", self.python, "-p", self.name, *options]

    def own_cache(self, folder):
        """Return the options with which an app sets up the provider's own cache."""
        Path(folder).mkdir(exist_ok=True)
        templates = description_of(self.name).folder_options
        return {name: value.format(cache=folder) for name, value in templates.items()}


def provider(name):
    python = os.environ.get("ORTCACHE_TEST_PYTHON")
    options = dict(word.split("=", 1) for word in GIVEN[1:])
    if python or name not in ("openvino", "qnn", "webgpu"):
        return Provider(provider_name(name), python or sys.executable, options, tolerance=1e-2)
    if name == "openvino":
        return Provider(provider_name(name), tool("openvino"), options or {"device_type": "CPU"})
    if name == "qnn":
        return Provider(provider_name(name), tool("plugins"), options or QNN)
    vulkan = Path(tool("vulkan", "../loader")).resolve().parent
    env = {
        "VK_ICD_FILENAMES": str(next(vulkan.glob("share/vulkan/icd.d/lvp*.json"))),
        "LD_LIBRARY_PATH": str(vulkan / "loader"),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    }
    return Provider(provider_name(name), tool("plugins"), options, env)


def copy_of(python, folder):
    """Copy an interpreter's environment to another path, and return the new interpreter."""
    # Hard links would change the signatures of files that other tests are using.
    run("cp", "-a", Path(python).parents[1], folder)
    return str(folder / "bin/python")
