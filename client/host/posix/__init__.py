"""What Linux and macOS share. Each name is described here, or else in ``linux``."""

from ortcache.host.posix.calls import *  # noqa: F403
from ortcache.host.posix.files import *  # noqa: F403
from ortcache.host.posix.places import *  # noqa: F403
from ortcache.host.posix.processes import *  # noqa: F403
from ortcache.host.posix.service import *  # noqa: F403
from ortcache.host.posix.sockets import *  # noqa: F403
from ortcache.host.posix.terminal import *  # noqa: F403
