import os

# These choose among qemu's CPU models. `make test-arm` runs them through qemu.sh.
collect_ignore_glob = [] if "QEMU_CPU" in os.environ else ["test_*.py"]

if not collect_ignore_glob:
    from tests.arm.programs import apps  # noqa: F401
