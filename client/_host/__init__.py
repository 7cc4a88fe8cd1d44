"""The one seam to the operating system: a module for each, with the same names.

``posix`` has what Linux and macOS share.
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
