"""The system calls of the client on Windows 10 and later.

``posix`` and ``linux`` document each name. The docstrings here only say what differs.
"""

from ortcache._host.windows.files import *  # noqa: F403
from ortcache._host.windows.locks import *  # noqa: F403
from ortcache._host.windows.machine import *  # noqa: F403
from ortcache._host.windows.pipes import *  # noqa: F403
from ortcache._host.windows.places import *  # noqa: F403
from ortcache._host.windows.security import *  # noqa: F403
from ortcache._host.windows.spawn import *  # noqa: F403
