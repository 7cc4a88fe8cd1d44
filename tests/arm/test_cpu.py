"""A bundle records the emulated CPU, and never the host's."""

import json

from tests.arm.programs import CLIENTS, TOOLS, Apps, export
from tests.support.harness import ROOT, run

HOST_CPUINFO = ("unshare", "--mount", "python3", ROOT / "tests/arm/host_cpuinfo.py")
NEOVERSE_N1, CORTEX_A53 = (("env", f"QEMU_CPU={name}") for name in ("neoverse-n1", "cortex-a53"))


def only_entry(bundle):
    (file,) = bundle.glob("entries/*.json")
    return json.loads(file.read_text())


def test_an_emulator_that_shows_the_hosts_cpuinfo(make_cache, path, tmp_path):
    # onnxruntime 1.30 and 1.32 crash on import there.
    apps = Apps(tmp_path, python=TOOLS / "onnxruntime-1.24/bin/python")
    shown = run(*HOST_CPUINFO, apps.python, "-c", "print(open('/proc/cpuinfo').read())").stdout
    assert "sse2" in shown.split() and "asimd" not in shown.split()

    bundles = {}
    for name, wrapper in {"usual": (), "with-host": HOST_CPUINFO}.items():
        with make_cache(name).current() as cache:
            bundle = tmp_path / f"{name}-bundle"
            bundles[name] = export(bundle, path, python=apps.python, wrapper=wrapper)
            cache.stop()
    usual, with_host = (only_entry(bundle)["toolchain"] for bundle in bundles.values())
    machine, *flags = with_host["toolchain.cpu"].split()
    assert machine == "aarch64" and "asimd" in flags
    assert not set(flags) & set(shown.split())
    assert with_host == usual

    # A hit shows that the client finds the CPU that the entry records.
    for client in CLIENTS:
        for wrapper in ((), HOST_CPUINFO):
            report = apps.from_bundle(client, bundles["with-host"], path, wrapper=wrapper)
            assert report["state"] == "hit", (client, wrapper, report["reason"])


def test_a_bundle_misses_on_a_cpu_of_another_class(apps, cache, path, tmp_path):
    bundle = export(tmp_path / "bundle", path, wrapper=NEOVERSE_N1)
    cache.stop()
    for client in CLIENTS:
        assert apps.from_bundle(client, bundle, path, wrapper=NEOVERSE_N1)["state"] == "hit"
        report = apps.from_bundle(client, bundle, path, wrapper=CORTEX_A53)
        assert report["state"] != "hit"
        assert "asimddp" in report["unbundled"] and "--portable" in report["unbundled"]
