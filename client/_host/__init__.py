"""The client's interface to the operating system.

``linux``, ``darwin`` and ``windows`` offer the same names, so no other part of the client tests the
platform. Each name is documented in ``posix`` or ``linux``. The other modules only say what
differs.

Every app imports this package, so it holds only what the client needs. The calls that only the
daemon, its workers and the command line make are in ``ortcache.host``.
"""

import sys

if sys.platform == "linux":
    from ortcache._host.linux import *  # noqa: F403
elif sys.platform == "win32":
    from ortcache._host.windows import *  # noqa: F403
else:
    from ortcache._host.darwin import *  # noqa: F403

# Elsewhere the client passes through before it calls any of this.
SUPPORTED = sys.platform in ("linux", "darwin", "win32")
