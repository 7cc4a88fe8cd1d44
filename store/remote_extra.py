"""The error for a missing `remote` extra, whose packages only the shared cache needs."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ortcache._common.protocol import OrtcacheError


@contextmanager
def required() -> Iterator[None]:
    """Put this around the import of a module that needs the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        has_pip = importlib.util.find_spec("pip")
        install = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
        package = str(error.name).partition(".")[0]
        raise OrtcacheError(
            f'{package} is not installed; run: {install} "ortcache[remote]"'
        ) from error
    except ImportError as error:
        raise OrtcacheError(f"a package of ortcache[remote] does not work here: {error}") from error
