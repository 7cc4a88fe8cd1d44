from tests.support.systems import WINDOWS

# The C library is for Linux only, and so is what these tests import.
collect_ignore_glob = ["test_*.py"] if WINDOWS else []

if not WINDOWS:
    from tests.native.clients import apps  # noqa: F401
    from tests.native.sanitized import app, built  # noqa: F401
