"""The system calls of the client that Linux and macOS share.

Every app imports this module, and each further module would add to its start-up time. So paths,
files, locks and the socket are all here, and standard modules are imported only on use.
"""

from __future__ import annotations

import _socket
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType

PROGRAM_SUFFIX = ""
# One end of a connection between a client and the daemon.
Channel = _socket.socket
# sockaddr_un holds 107 bytes on Linux and 103 on macOS.
_MAX_PATH_BYTES = 103
SOCKET_NAME = "daemon.sock"
# How Python reports a function or a module that it was built without, and a limit that it may
# not set.
_UNAVAILABLE = (AttributeError, ImportError, ValueError)


class optional:
    """Skips the rest of a ``with`` block if a call in it is missing from this Python, or fails.

    ``contextlib.suppress`` would do, but apps would pay for importing it.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> bool:
        # A sandbox can deny a call with any errno. An OSError with none comes from the app, as
        # when its signal handler raises TimeoutError.
        is_from_system = isinstance(error, OSError) and error.errno is not None
        return is_from_system or isinstance(error, _UNAVAILABLE)


def absolute(name: str) -> str:
    """Return an absolute path that keeps its symlinks.

    ONNX Runtime looks for external data beside the path as given, not beside a link's target.
    """
    if name[:1] == "/" and "/." not in name and "//" not in name and name[-1] != "/":
        return name
    if ".." in name and ".." in name.split(os.sep):
        # Collapsing "link/.." as text would name another file.
        folder, base = os.path.split(name)
        name = os.path.join(os.path.realpath(folder), base)
    return os.path.abspath(name)


def real_path(path: str) -> str:
    return os.path.realpath(path)


def for_providers(path: str) -> str:
    """Return a spelling of the path that every execution provider can open."""
    return path


def beside(folder: str, location: str) -> str:
    """Return the path of a model's external data file, spelled as file events spell it."""
    return os.path.join(folder, location)


def openable(path: str) -> str:
    """Return a form of the path that other libraries can open, however long it is."""
    return path


def config_home() -> str:
    """Return the folder that holds the user's configuration files."""
    found = os.path.expanduser(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    return "/.config" if found.startswith("~/") else found  # there is no home folder


def library_variables() -> dict[str, str]:
    """Return any extra variables that a worker needs to find this process's libraries."""
    return {}


def runtime_facts(folder: str) -> dict[str, str]:
    """Return what identifies the onnxruntime in this folder, besides its version and build."""
    return {}


def machine_name() -> str:
    return os.uname().nodename


def user_id() -> int:
    return os.geteuid()


def owner(path: str) -> int:
    return os.stat(path).st_uid


def is_private(path: str, *, may_be_read: bool = False) -> bool:
    """Whether this user owns the path, and others have no access (or, if allowed, only read)."""
    found = os.lstat(path)
    return found.st_uid == user_id() and not found.st_mode & (0o022 if may_be_read else 0o077)


def make_folder(path: str) -> None:
    """Create a folder that only this user can access, unless it exists."""
    os.makedirs(path, mode=0o700, exist_ok=True)


def how_to_make_private(path: str) -> str:
    """Return a shell command for the user that takes away other users' access."""
    return f"chmod go= {path}"


def may_write(path: str) -> bool:
    # Asking for the effective ids takes faccessat2, which older container runtimes deny.
    is_set_id = os.geteuid() != os.getuid() or os.getegid() != os.getgid()
    return os.access(path, os.W_OK, effective_ids=is_set_id)


def signature(path: str | os.PathLike[str]) -> tuple[int, int, int, int, int] | None:
    """Return the device, inode, size, mtime and ctime of a file, or None if stat fails."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def signature_of(fd: int) -> tuple[int, int, int, int, int]:
    found = os.fstat(fd)
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def open_file(path: str, flags: int) -> int:
    """Open one of ortcache's files, without preventing its deletion. A new file is private."""
    return os.open(path, flags, 0o600)


def open_to_read(path: str) -> int:
    """Open a user's file for ``read_at`` and ``read_into``. Close it with ``stop_reading``.

    Raises BlockingIOError if a writer has the file locked.
    """
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def stop_reading(fd: int) -> None:
    os.close(fd)


def read_at(fd: int, length: int, offset: int) -> bytes:
    return os.pread(fd, length, offset)


def read_into(fd: int, block: memoryview, offset: int) -> int:
    """Read into the block, and return the number of bytes read."""
    # preadv saves a copy, but not every Python has it. pread reports any real error again.
    with optional():
        return os.preadv(fd, [block], offset)
    data = os.pread(fd, len(block), offset)
    block[: len(data)] = data
    return len(data)


def flock(fd: int, *, shared: bool = False) -> bool:
    """Try to lock a whole file. The lock lasts until every copy of the descriptor is closed."""
    import fcntl

    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_folder(path: str) -> int | None:
    """Try to lock a folder. Return the descriptor that holds the lock, or None if it is taken."""
    fd = os.open(path, os.O_RDONLY)
    is_locked = False
    try:
        is_locked = flock(fd)
    finally:
        if not is_locked:
            os.close(fd)
    return fd if is_locked else None


def unlock_folder(fd: int) -> None:
    """Release the lock. Closing alone would not, if another thread has forked meanwhile."""
    import fcntl

    fcntl.flock(fd, fcntl.LOCK_UN)


def lock_byte(fd: int, offset: int) -> bool:
    """Try to take a shared lock on one byte.

    The lock ends when this process closes any descriptor of the file.
    """
    import fcntl

    with optional():
        fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, offset)
        return True
    return False


def unlock_byte(fd: int, offset: int) -> None:
    import fcntl

    fcntl.lockf(fd, fcntl.LOCK_UN, 1, offset)


def file_size_limit() -> float:
    """Return the largest file size allowed. Writing beyond it raises SIGXFSZ, which kills."""
    return soft_limit("FSIZE")


def soft_limit(name: str) -> float:
    """Return the soft ``RLIMIT_<name>``, or infinity if there is none or it cannot be read."""
    with optional():
        import resource

        most = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]
        if most != resource.RLIM_INFINITY:
            return most
    return float("inf")


def descriptor_limit() -> int:
    """Return how many descriptors may be open, or a default if a sandbox hides the limit."""
    return os.sysconf("SC_OPEN_MAX")


def above_standard_streams(fd: int) -> int:
    """Move a descriptor above 2. It can get 0, 1 or 2 if the app has closed those streams."""
    if fd > 2:
        return fd
    import fcntl

    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)


def socket_path(root: str) -> str:
    """Return the address of the daemon for this cache folder.

    The socket is inside the cache folder, unless that path would be too long for a socket.
    """
    real = os.path.realpath(root)
    inside = os.path.join(real, SOCKET_NAME)
    if len(os.fsencode(inside)) <= _MAX_PATH_BYTES:
        return inside
    import hashlib

    # Not TMPDIR or XDG_RUNTIME_DIR: two apps of one user may disagree about those.
    name = hashlib.sha256(os.fsencode(real)).hexdigest()[:24]
    return f"/tmp/ortcache-{os.geteuid()}/{name}.sock"


def socket_parts(path: str) -> tuple[str, ...]:
    """Return the folder and the file of the socket. Both must be private."""
    return os.path.dirname(path), path


def connect(path: str, seconds: float) -> int:
    """Connect to the daemon within ``seconds``, and return the descriptor."""
    connected = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connected.settimeout(seconds)
        connected.connect(path)
        return connected.detach()
    finally:
        connected.close()


class _BorrowedSocket(_socket.socket):
    # By the time that it is freed, the app may have closed the descriptor and reused its number.
    __del__ = _socket.socket.detach


def channel(fd: int) -> Channel:
    """Wrap a descriptor from ``connect``, which the caller must still close."""
    return _BorrowedSocket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)


def send_all(connected: Channel, data: bytes) -> None:
    # An app may have restored SIGPIPE's default action, which kills.
    connected.sendall(data, getattr(_socket, "MSG_NOSIGNAL", 0))


def after_fork(in_child: Callable[[], None]) -> None:
    """Register a function to be called in the child after each fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def run_unwaited(command: list[str], env: dict[str, str], lock_fd: int, log: str) -> None:
    from ortcache._host import posix_spawn

    posix_spawn.run_unwaited(command, env, lock_fd, log)


def run_briefly(command: list[str], env: dict[str, str], seconds: float) -> bytes:
    from ortcache._host import posix_spawn

    return posix_spawn.run_briefly(command, env, seconds)
