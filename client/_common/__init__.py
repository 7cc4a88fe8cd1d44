"""What the client shares with the daemon and the command line.

Like the rest of the client, it needs only the standard library of Python 3.10.
"""

VERSION = "0.3.0"
