"""Describing the devices of providers that were registered from a library."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ortcache._common.messages import PluginFields


def offered(ort: Any, name: str) -> list[Any]:
    listed = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else ()
    return [device for device in listed if device.ep_name == name]


def by_name(ort: Any, name: str) -> PluginFields:
    """Describe a provider that the app has only named, so that ORT chooses its device."""
    devices = offered(ort, name) if name != "CPUExecutionProvider" else []
    library = devices[0].ep_metadata.get("library_path") if devices else None
    return {"library": library, "about": about(devices)} if library else {"library": None}


def by_devices(ort: Any, chosen: list[Any]) -> PluginFields:
    """Describe the devices that the app chose. Equal ones differ only by their place in a list."""
    listed = [_place(device) for device in offered(ort, chosen[0].ep_name)]
    return {
        "library": chosen[0].ep_metadata.get("library_path"),
        "devices": [[one.device.vendor_id, one.device.device_id] for one in chosen],
        "ordinals": [listed.index(_place(device)) for device in chosen],
        "about": about(chosen),
    }


def about(devices: list[Any]) -> dict[str, str]:
    """The plugin's versions and the devices' models, without anything that says where they are."""
    found: dict[str, set[str]] = {}
    for one in devices:
        device = one.device
        words = (device.type.name, device.vendor, device.metadata.get("Description"))
        model = f"{' '.join(filter(None, words))} {device.vendor_id:#06x}:{device.device_id:#06x}"
        for name, value in (*one.ep_metadata.items(), *device.metadata.items(), ("model", model)):
            if name == "model" or "version" in name.lower():
                found.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(values)) for name, values in sorted(found.items())}


def _place(one: Any) -> tuple[Any, ...]:
    device = one.device
    ids = (device.type, device.vendor_id, device.device_id)
    return (*ids, device.metadata, one.ep_metadata, one.ep_options)
