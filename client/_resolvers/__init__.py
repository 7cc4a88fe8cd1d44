"""Who has an answer to a request? The resolvers are asked in order, and the first answer counts.

1. A bundle, if ORTCACHE_BUNDLE names any (``bundles``).
2. The daemon, if it runs (``daemon``).
3. The ready records that it left, which spare a CPU session the wait for its start (``records``).
4. A daemon that is started for this request.

Before that, a model that was passed as bytes becomes a file (``copies``). Only ``daemon`` is
imported with the client; the others are imported when a request gets to them.
"""

from __future__ import annotations

import os

from ortcache._common import environment, paths
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import OrtcacheError, one_line
from ortcache._resolvers import daemon
from ortcache._resolvers.answers import Miss

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ortcache._resolvers.answers import Offer, Request

BYTES_NOT_ALLOWED = f"the model was passed as bytes, which are stored only with {paths.BYTES}=1"
PATH_LEADS_NOWHERE = "the path does not lead to the file as it is written"
ORT_FILE = "a .ort file is already optimized"
ORT_BYTES = "a .ort model is already optimized"


def set_model(request: Request, model: object) -> None:
    """Give the request its path or its bytes. Raises OrtcacheError if they cannot be cached."""
    if isinstance(model, (str, os.PathLike)):
        given = os.fspath(model)
        request.path = path = paths.absolute(given)
        if path != given and not os.path.exists(model) and os.path.exists(path):
            raise OrtcacheError(PATH_LEADS_NOWHERE)
        if path.lower().endswith(".ort"):
            raise OrtcacheError(ORT_FILE)
    elif not (isinstance(model, bytes) and environment.may_copy_bytes()):
        raise OrtcacheError(BYTES_NOT_ALLOWED)
    elif len(model) < 8 or model[4:8] == b"ORTM":
        raise OrtcacheError(ORT_BYTES)
    else:
        request.model_bytes = model


def resolve(request: Request) -> Offer | Miss:
    try:
        if not request.path and (miss := _find_copy(request)):
            return miss
        for resolver in (_from_bundles, daemon.from_running_daemon, _from_records):
            if answer := resolver(request):
                return answer
        return daemon.from_started_daemon(request)
    except Exception as error:
        reraise_app_exception(error)
        return bypass(request, one_line(error) or repr(error))


def bypass(request: Request, reason: str) -> Miss:
    """A miss that the client has decided by itself."""
    return Miss(reason) if environment.is_disabled() else daemon.Bypass(request, reason)


def _find_copy(request: Request) -> Miss | None:
    from ortcache._resolvers import copies

    return copies.set_path(request)


def _from_bundles(request: Request) -> Offer | None:
    if request.copy or not os.environ.get(paths.BUNDLE):
        return None
    from ortcache._resolvers import bundles

    return bundles.resolve(request, instead=resolve)


def _from_records(request: Request) -> Offer | Miss | None:
    from ortcache._resolvers import records

    return records.resolve(request)


# An app with a bundle may go on to drop the rights that it needs to import these.
if os.environ.get(paths.BUNDLE):
    for _name in ("ortcache._resolvers.bundles", "ortcache._ort.plugins", "glob", "hashlib"):
        __import__(_name)
