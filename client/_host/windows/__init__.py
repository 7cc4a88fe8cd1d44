"""Windows 10 and later. ``posix`` and ``linux`` describe each name."""

from ortcache._host.generic import *  # noqa: F403
from ortcache._host.windows.console import *  # noqa: F403
from ortcache._host.windows.files import *  # noqa: F403
from ortcache._host.windows.locks import *  # noqa: F403
from ortcache._host.windows.machine import *  # noqa: F403
from ortcache._host.windows.pipes import *  # noqa: F403
from ortcache._host.windows.places import *  # noqa: F403
from ortcache._host.windows.processes import *  # noqa: F403
from ortcache._host.windows.security import *  # noqa: F403
from ortcache._host.windows.service import *  # noqa: F403
