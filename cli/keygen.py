"""The `keygen` command."""

from typing import Annotated

import typer

from ortcache._common.protocol import OrtcacheError
from ortcache.cli import arguments
from ortcache.cli.output import say_whole


def keygen(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A new file for the private key.")],
) -> None:
    """Write a key for signing the shared cache's entries, and print its public key.

    FILE goes into remote.signing_key, and the public key into remote.trusted_keys.

    Example: ortcache keygen ci.key
    """
    from ortcache.store import remote_extra

    with remote_extra.required():
        from ortcache.store import signing
    path = arguments.path(file)
    try:
        say_whole(signing.generate(path))
    except FileExistsError as error:
        raise OrtcacheError(f"{path} exists already", "name a new file") from error
    except OSError as error:
        raise OrtcacheError(f"{path} cannot be written: {error.strerror}") from error
