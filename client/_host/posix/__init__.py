"""What Linux and macOS share. Each name is described here, or else in ``linux``."""

from ortcache._host.posix.calls import *  # noqa: F403
from ortcache._host.posix.files import *  # noqa: F403
from ortcache._host.posix.places import *  # noqa: F403
from ortcache._host.posix.processes import *  # noqa: F403
from ortcache._host.posix.service import *  # noqa: F403
from ortcache._host.posix.sockets import *  # noqa: F403
from ortcache._host.posix.terminal import *  # noqa: F403
