"""The system calls that are specific to Windows 10 and later.

``posix`` and ``linux`` document each name. The docstrings here only say what differs.
"""

from ortcache.host.generic import *  # noqa: F403
from ortcache.host.windows.commands import *  # noqa: F403
from ortcache.host.windows.console import *  # noqa: F403
from ortcache.host.windows.processes import *  # noqa: F403
from ortcache.host.windows.service import *  # noqa: F403
from ortcache.host.windows.storage import *  # noqa: F403
