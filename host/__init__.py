"""The seam to the operating system for the daemon, its workers and the command line."""

from ortcache._host import *  # noqa: F403
