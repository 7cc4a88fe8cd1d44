"""Users, as their SIDs, and who may open what."""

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

# SYSTEM and Administrators, who can take anything, as root can.
_ABOVE_ALL = ("S-1-5-18", "S-1-5-32-544")
# These stand for the owner, or are asked of an app container on top of its user's own rights.
_NOBODY_ELSE = ("S-1-3-", "S-1-15-")
_FILE, _KERNEL_OBJECT = 1, 6
_OWNER, _DACL, _PROTECTED = 1, 4, 0x80000000
_ALLOWING = (0, 9)
# Data, attributes, deleting, the rights themselves; and the generic rights that hold those.
_CHANGING = 0x2 | 0x4 | 0x10 | 0x40 | 0x100 | 0x10000 | 0x40000 | 0x80000 | 0x50000000
_TOKEN_USER, _TOKEN_OWNER, _TOKEN_ELEVATION = 1, 4, 20
_QUERY, _ADJUST_DEFAULT = 8, 0x80
_ADD_SUBDIRECTORY, _FOR_FOLDERS = 4, 0x02000000


class _Attributes(ctypes.Structure):
    _fields_ = (("size", DWORD), ("descriptor", WORD), ("is_inherited", ctypes.c_int))


@functools.cache
def own_identity() -> tuple[str, bool]:
    """The user, and whether this process has an administrator's rights."""
    with api.Handle(_own_token(_QUERY)) as token:
        return _identity(token)


def user_id() -> str:
    return own_identity()[0]


def client_identity(pipe: int) -> tuple[str, bool]:
    """Something must have been read from it."""
    token = WORD()
    api.checked(advapi.ImpersonateNamedPipeClient(pipe))
    try:
        api.checked(advapi.OpenThreadToken(kernel.GetCurrentThread(), _QUERY, 1, byref(token)))
    finally:
        advapi.RevertToSelf()
    with api.Handle(token.value) as opened:
        return _identity(opened)


def own_new_files() -> None:
    """An administrator's would belong to that group, and be closed to the same user without it."""
    with api.Handle(_own_token(_QUERY | _ADJUST_DEFAULT)) as token:
        advapi.SetTokenInformation(
            token, _TOKEN_OWNER, _about(token, _TOKEN_USER), ctypes.sizeof(WORD)
        )


@functools.cache
def private(is_pipe: bool = False) -> Any:
    """The attributes for a new file, folder or pipe."""
    user, descriptor = user_id(), WORD()
    rights = f"(A;;FA;;;{user})" if is_pipe else f"(A;OICI;FA;;;{user})(A;OICI;FA;;;SY)"
    convert = advapi.ConvertStringSecurityDescriptorToSecurityDescriptorW
    api.checked(convert(f"O:{user}D:P{rights}", 1, byref(descriptor), None))
    return ctypes.pointer(_Attributes(ctypes.sizeof(_Attributes), descriptor.value, 0))


def owner(path: str) -> str:
    found = _rights(path)[0]
    return user_id() if found in _ABOVE_ALL else found


def is_private(path: str, *, may_be_read: bool = False) -> bool:
    found, others = _rights(path)
    return found in (user_id(), *_ABOVE_ALL) and not others & (_CHANGING if may_be_read else -1)


def pipe_owner(pipe: int) -> str:
    """Nobody can give a pipe to another user. One that is open to others is as good as theirs."""
    found, others = _rights(pipe)
    return "anybody" if others else found


def make_folder(path: str) -> None:
    if not os.path.isdir(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if not kernel.CreateDirectoryW(openable(path), private()) and not os.path.isdir(path):
            raise api.error(path)


def make_private(folder: str) -> None:
    present, rights, is_default = DWORD(), WORD(), DWORD()
    descriptor = private().contents.descriptor
    advapi.GetSecurityDescriptorDacl(descriptor, byref(present), byref(rights), byref(is_default))
    what = (openable(folder), _FILE, _DACL | _PROTECTED)
    if code := advapi.SetNamedSecurityInfoW(*what, None, None, rights.value, None):
        raise api.error(folder, code)


def how_to_make_private(path: str) -> str:
    return f'icacls "{path}" /inheritance:r /grant:r "*{user_id()}:(OI)(CI)F"'


def may_write(path: str) -> bool:
    how = (_ADD_SUBDIRECTORY, api.SHARE_ALL, None, api.OPEN_EXISTING, _FOR_FOLDERS, None)
    try:
        with api.Handle(kernel.CreateFileW(openable(path), *how)):
            return True
    except OSError:
        return False


def _own_token(access: int) -> int:
    token = WORD()
    api.checked(advapi.OpenProcessToken(kernel.GetCurrentProcess(), access, byref(token)))
    return token.value


def _about(token: int, what: int, size: int = 256) -> Any:
    found = ctypes.create_string_buffer(size)
    api.checked(advapi.GetTokenInformation(token, what, found, size, byref(DWORD())))
    return found


def _identity(token: int) -> tuple[str, bool]:
    user = _about(token, _TOKEN_USER)
    return _text(WORD.from_buffer(user).value), any(_about(token, _TOKEN_ELEVATION, 4).raw)


def _text(sid: int) -> str:
    text = WORD()
    api.checked(advapi.ConvertSidToStringSidW(sid, byref(text)))
    try:
        return ctypes.wstring_at(text.value)
    finally:
        kernel.LocalFree(text.value)


def _rights(what: str | int) -> tuple[str, int]:
    """The owner of a path or of a handle, and all the rights that any other user has."""
    sid, listed, descriptor, entry = WORD(), WORD(), WORD(), WORD()
    results = (_OWNER | _DACL, byref(sid), None, byref(listed), None, byref(descriptor))
    if isinstance(what, str):
        code = advapi.GetNamedSecurityInfoW(openable(os.path.abspath(what)), _FILE, *results)
    else:
        code = advapi.GetSecurityInfo(what, _KERNEL_OBJECT, *results)
    if code:
        raise api.error(what if isinstance(what, str) else None, code)
    try:
        others, number = 0 if listed.value else -1, 0  # no list allows everything
        while listed.value and advapi.GetAce(listed.value, number, byref(entry)):
            number += 1
            if ctypes.string_at(entry.value, 1)[0] in _ALLOWING:
                who = _text(entry.value + 8)
                if who not in (user_id(), *_ABOVE_ALL) and not who.startswith(_NOBODY_ELSE):
                    others |= DWORD.from_address(entry.value + 4).value
        return _text(sid.value) if sid.value else "nobody", others
    finally:
        kernel.LocalFree(descriptor.value)
