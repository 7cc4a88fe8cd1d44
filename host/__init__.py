"""The interface to the operating system for the daemon, its workers and the command line.

It offers every name of the client's ``ortcache._host``, and adds those that apps never need.
``linux``, ``darwin`` and ``windows`` offer the same names. Each is documented in ``posix`` or
``linux``, and the other modules only say what differs.

``ortcache run`` imports this package before every command, so standard modules are imported on use.
The session worker imports it under the app's interpreter, so it must run on Python 3.10.
"""

import sys

from ortcache._host import *  # noqa: F403

if sys.platform == "linux":
    from ortcache.host.linux import *  # noqa: F403
elif sys.platform == "win32":
    from ortcache.host.windows import *  # noqa: F403
else:
    from ortcache.host.darwin import *  # noqa: F403
