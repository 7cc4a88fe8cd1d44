"""File ownership and access lists. A user is identified by the text form of a SID."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import byref

from ortcache._host.windows import api
from ortcache._host.windows.api import DWORD, WORD, advapi, kernel
from ortcache._host.windows.places import openable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# SYSTEM and Administrators. Like root, they can take over any file, so their access is ignored.
_PRIVILEGED = ("S-1-5-18", "S-1-5-32-544")
# Prefixes of SIDs that give no other user access. They stand for the owner, or for an app
# container, which needs its user's rights as well.
_NOT_OTHER_USERS = ("S-1-3-", "S-1-15-")
_FILE, _KERNEL_OBJECT = 1, 6
_OWNER, _DACL = 1, 4
# The types of access control entries that grant rights.
_ALLOWING = (0, 9)
# The rights to write data or attributes, to delete, and to change the access list or the owner, and
# the generic rights that include these.
_WRITE_RIGHTS = 0x2 | 0x4 | 0x10 | 0x40 | 0x100 | 0x10000 | 0x40000 | 0x80000 | 0x50000000
_TOKEN_USER, _TOKEN_ELEVATION = 1, 20
_QUERY = 8
_ADD_SUBDIRECTORY, _FOR_FOLDERS = 4, 0x02000000


class _Attributes(ctypes.Structure):
    """Windows' SECURITY_ATTRIBUTES structure."""

    _fields_ = (("size", DWORD), ("descriptor", WORD), ("is_inherited", ctypes.c_int))


@functools.cache
def own_identity() -> tuple[str, bool]:
    """Return this process's user, and whether it is elevated."""
    with api.Handle(own_token(_QUERY)) as token:
        return _identity(token)


def user_id() -> str:
    return own_identity()[0]


def client_identity(pipe: int) -> tuple[str, bool]:
    """Return the user of a pipe's client, and whether it is elevated.

    Windows allows this only after something has been read from the pipe.
    """
    token = WORD()
    api.checked(advapi.ImpersonateNamedPipeClient(pipe))
    try:
        api.checked(advapi.OpenThreadToken(kernel.GetCurrentThread(), _QUERY, 1, byref(token)))
    finally:
        advapi.RevertToSelf()
    with api.Handle(token.value) as opened:
        return _identity(opened)


@functools.cache
def private(is_pipe: bool = False) -> Any:
    """Return security attributes that make a new file, folder or pipe private to this user."""
    user, descriptor = user_id(), WORD()
    rights = f"(A;;FA;;;{user})" if is_pipe else f"(A;OICI;FA;;;{user})(A;OICI;FA;;;SY)"
    convert = advapi.ConvertStringSecurityDescriptorToSecurityDescriptorW
    api.checked(convert(f"O:{user}D:P{rights}", 1, byref(descriptor), None))
    return ctypes.pointer(_Attributes(ctypes.sizeof(_Attributes), descriptor.value, 0))


def owner(path: str) -> str:
    found = _rights(path)[0]
    return user_id() if found in _PRIVILEGED else found


def is_private(path: str, *, may_be_read: bool = False) -> bool:
    found, others = _rights(path)
    return found in (user_id(), *_PRIVILEGED) and not others & (
        _WRITE_RIGHTS if may_be_read else -1
    )


def pipe_owner(pipe: int) -> str:
    """Return the owner of a pipe, or "anybody" if other users have access to it.

    The owner can be trusted, because a user cannot give a pipe to someone else.
    """
    found, others = _rights(pipe)
    return "anybody" if others else found


def make_folder(path: str) -> None:
    if not os.path.isdir(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if not kernel.CreateDirectoryW(openable(path), private()) and not os.path.isdir(path):
            raise api.error(path)


def how_to_make_private(path: str) -> str:
    return f'icacls "{path}" /inheritance:r /grant:r "*{user_id()}:(OI)(CI)F"'


def may_write(path: str) -> bool:
    parameters = (_ADD_SUBDIRECTORY, api.SHARE_ALL, None, api.OPEN_EXISTING, _FOR_FOLDERS, None)
    try:
        with api.Handle(kernel.CreateFileW(openable(path), *parameters)):
            return True
    except OSError:
        return False


def own_token(access: int) -> int:
    token = WORD()
    api.checked(advapi.OpenProcessToken(kernel.GetCurrentProcess(), access, byref(token)))
    return token.value


def token_information(token: int, what: int, size: int = 256) -> Any:
    found = ctypes.create_string_buffer(size)
    api.checked(advapi.GetTokenInformation(token, what, found, size, byref(DWORD())))
    return found


def _identity(token: int) -> tuple[str, bool]:
    user = token_information(token, _TOKEN_USER)
    elevation = token_information(token, _TOKEN_ELEVATION, size=4)
    return _sid_text(WORD.from_buffer(user).value), any(elevation.raw)


def _sid_text(sid: int) -> str:
    text = WORD()
    api.checked(advapi.ConvertSidToStringSidW(sid, byref(text)))
    try:
        return ctypes.wstring_at(text.value)
    finally:
        kernel.LocalFree(text.value)


def _rights(what: str | int) -> tuple[str, int]:
    """Return the owner of a path or a handle, and the mask of all rights that other users have."""
    sid, acl, descriptor, entry = WORD(), WORD(), WORD(), WORD()
    results = (_OWNER | _DACL, byref(sid), None, byref(acl), None, byref(descriptor))
    if isinstance(what, str):
        code = advapi.GetNamedSecurityInfoW(openable(os.path.abspath(what)), _FILE, *results)
    else:
        code = advapi.GetSecurityInfo(what, _KERNEL_OBJECT, *results)
    if code:
        raise api.error(what if isinstance(what, str) else None, code)
    try:
        others, number = 0 if acl.value else -1, 0  # without a list, all is allowed
        while acl.value and advapi.GetAce(acl.value, number, byref(entry)):
            number += 1
            if ctypes.string_at(entry.value, 1)[0] in _ALLOWING:
                who = _sid_text(entry.value + 8)
                if who not in (user_id(), *_PRIVILEGED) and not who.startswith(_NOT_OTHER_USERS):
                    others |= DWORD.from_address(entry.value + 4).value
        return _sid_text(sid.value) if sid.value else "nobody", others
    finally:
        kernel.LocalFree(descriptor.value)
