"""What the key knows of the machine."""

import os
import winreg

import pytest

import ortcache
from ortcache import host
from ortcache._common import environment, toolchain_facts
from tests.support.systems import WINE

NPUS = "{f01a9d53-3ff6-48d2-9f97-c8a7004be10c}"
CONTROL = "SYSTEM\\CurrentControlSet\\"


def test_the_cpu_and_the_kind_of_onnxruntime():
    ask = ortcache._ort.describing.describe(None, None, None, {})
    found = toolchain_facts.software(ask, host.cpu_features(), None)
    machine, *flags, model = found["cpu"].split()
    assert (machine, bool({"sse2", "asimd"} & set(flags))) == (found["machine"], True)
    assert model.count("-") == 3


def test_the_first_dll_of_each_name_on_the_apps_path(tmp_path, monkeypatch):
    def found(*folders):
        monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name) for name in folders))
        ask = ortcache._ort.describing.describe(None, None, None, {})
        return toolchain_facts.software(ask, "", ["sdk*.dll", "libsdk.so*"])

    for name, release in (("a", b"1"), ("copy", b"1"), ("b", b"2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "sdk.dll").write_bytes(b"MZ" + release + bytes(20_000))
    assert found("a", "b") == found("nowhere", "copy") != found("b", "a")
    assert "library.onnxruntime_providers_shared.dll" in found()


def test_a_dll_that_the_app_has_loaded_comes_first(monkeypatch):
    monkeypatch.setattr("ortcache._host.windows.machine._SDKS", ("onnxruntime_pybind11_state.pyd",))
    assert environment.current()["PATH"].split(os.pathsep)[0].endswith("onnxruntime\\capi")


@pytest.mark.skipif(not WINE, reason="it adds a device to the machine")
def test_a_device_with_its_driver():
    device, driver = "Enum\\PCI\\VEN_8086&DEV_7D1D\\0", f"Control\\Class\\{NPUS}\\0000"

    def register(key, **values):
        with winreg.CreateKey(winreg.HKEY_LOCAL_MACHINE, CONTROL + key) as opened:
            for name, value in values.items():
                kind = winreg.REG_MULTI_SZ if isinstance(value, list) else winreg.REG_SZ
                winreg.SetValueEx(opened, name, 0, kind, value)

    try:
        ids = ["PCI\\VEN_8086&DEV_7D1D&SUBSYS_00000000", "PCI\\VEN_8086"]
        register(device, ClassGUID=NPUS, HardwareID=ids, Driver=f"{NPUS}\\0000")
        for version in ("32.0.100.1", "32.0.100.2"):
            register(driver, DriverVersion=version)
            assert f"0x8086:0x7d1d {version}" in host.accelerators().split(", ")
    finally:
        for key in (device, driver):
            winreg.DeleteKey(winreg.HKEY_LOCAL_MACHINE, CONTROL + key)
