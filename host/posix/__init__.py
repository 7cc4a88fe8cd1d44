"""The system calls that Linux and macOS share."""

from ortcache.host.posix.commands import *  # noqa: F403
from ortcache.host.posix.files import *  # noqa: F403
from ortcache.host.posix.processes import *  # noqa: F403
from ortcache.host.posix.service import *  # noqa: F403
