"""What to do about each reason for a miss.

A reason may come from the daemon, from either client of any release, or from a stored failure, and
it travels as a sentence. So its remedy is found by a phrase of that sentence. The first row counts.
"""

from __future__ import annotations

_NOTHING = "nothing needs to be done"
_AGAIN = "start the app again"
_WAIT = "run it with `ortcache run --wait`"

# A model for which one of these is the reason is skipped by design.
TOO_QUICK = "artifact would save less than build.min_saving"
_SKIPPED = {
    TOO_QUICK: f"{_NOTHING}; `ortcache build MODEL` caches it all the same",
    "its artifact gains nothing": f"{_NOTHING}, since the model itself loads as fast",
    "loads more slowly than the model": f"{_NOTHING}, since the model itself loads faster",
    "is already optimized": f"{_NOTHING}; load the .onnx model to have it cached",
    "it is already compiled": f"{_NOTHING}; load the source model to have it cached",
    "it is an artifact already": f"{_NOTHING}; load the source model to have it cached",
    "there is no optimization to cache": "raise graph_optimization_level to have it cached",
}

REMEDIES = {
    **_SKIPPED,
    # The app and its options.
    "ORTCACHE_DISABLE is set": "unset ORTCACHE_DISABLE",
    "which are stored only with": "set ORTCACHE_BYTES=1, or pass the model's path",
    "its bytes are not a complete model": "pass the model's path",
    "its bytes exceed this process's limit": "pass the model's path, or raise `ulimit -f`",
    "to decide whether its bytes are stored": _AGAIN,
    "the path does not lead to the file": "pass a path without `..` after a missing folder",
    "near its limit of memory mappings": (
        "raise the sysctl vm.max_map_count, or keep fewer sessions"
    ),
    "a frozen or embedded app": "ship a bundle from `ortcache export`",
    "cannot tell what was set": (
        "create the options after ortcache is turned on, or with ortcache.SessionOptions()"
    ),
    "with a bare name": "register the library by its path",
    "has changed since this process loaded it": _AGAIN,
    "in a way that the key cannot cover": "leave that call or argument out to have it cached",
    "cannot be honoured by a cached session": "leave that option out to have it cached",
    "is not known to be safe with a cached session": "leave that entry out to have it cached",
    "refers to something the key cannot cover": (
        "leave that option out, or have it name an existing input file"
    ),
    "lets the model choose its own options": "unset ORT_LOAD_CONFIG_FROM_MODEL",
    "sets up the provider's own cache": "unset that variable, since ortcache takes its place",
    "set_seed was called": "leave set_seed out, or give the random operators a seed attribute",
    "given both as an argument and in SessionOptions": "give the providers in one of the two ways",
    "are not a list of names": "pass providers as a list of names, or of (name, options) pairs",
    "cannot share one artifact": "name only one provider that compiles",
    "is not a known provider": "check the provider's name",
    "does not know how to cache for": "upgrade ortcache, or use another provider",
    "is a stand-in": "nothing can be cached while onnxruntime is mocked",
    "has taken the place of onnxruntime's own": "call onnxruntime's own InferenceSession",
    "this onnxruntime has changed": "upgrade ortcache",
    "which ortcache does not know": "upgrade ortcache",
    "set ORTCACHE_LIBRARY": "set ORTCACHE_LIBRARY to a libonnxruntime of the same build",
    # The model.
    "the file does not exist": "check the model's path",
    "the app deleted the model": f"{_NOTHING}; if its content repeats, a later start hits",
    "changed meanwhile": f"{_AGAIN} once the model is no longer being written",
    "keeps changing": f"{_AGAIN} once the model is no longer being written",
    "still open for writing": "close the model's file before loading it",
    "does not see the same file": (
        "give each container its own ORTCACHE_DIR, or mount the same files at the same paths"
    ),
    "the app is in another container": "give each container its own ORTCACHE_DIR",
    "which the next session gets": _AGAIN,
    # The provider.
    "raised an error at the last start": _AGAIN,
    "did not start": (
        "repair the provider, or leave it out; ORT's fallback is cached from the next start"
    ),
    "takes no node": "check the provider's options, and fix the model's free dimensions",
    "only as it runs": (
        "fix the model's free dimensions, as with add_free_dimension_override_by_name"
    ),
    "cannot load what it saves": "run `ortcache doctor`, which says how to repair the provider",
    "on another provider": f"{_NOTHING}, since the model itself runs faster",
    # The build.
    "was deleted during the build": f"{_AGAIN}, which then waits for the build",
    "was deleted before it could build": _AGAIN,
    "which an option names": f"check that file, and {_AGAIN}",
    "restart the app": _AGAIN,
    "has no working onnxruntime": (
        "install onnxruntime there, or name the app's interpreter or library with --python"
    ),
    "store.max_size": "raise store.max_size in the settings",
    "store.min_free": "free some disk space, or move ORTCACHE_DIR",
    "the disk is full": "free some disk space, or move ORTCACHE_DIR",
    "short of memory": "free some memory; the build is tried again by itself",
    "it did not finish within": "raise build.timeout in the settings",
    "its artifact was evicted": (
        "`ortcache build MODEL` brings it back; `ortcache pin` or a larger store keeps it"
    ),
    "its artifact was removed": "`ortcache build MODEL` brings it back",
    "in its first run on the artifact": (
        "if the app had another cause to die, run `ortcache build MODEL`"
    ),
    "an internal error in ortcache": "report it, with the output of `ortcache daemon logs`",
    # The daemon and the store.
    "the daemon did not answer": "run `ortcache daemon restart`",
    "the daemon was stopped": _AGAIN,
    "the daemon could not be": "run `ortcache doctor`",
    "upgrade ortcache": "upgrade ortcache, and run `ortcache daemon restart`",
    "ORTCACHE_DIR": "set ORTCACHE_DIR to a writable folder of this user's",
    "is open to other users": "run `ortcache doctor`, which says how to make it private",
}

# These phrases are ORT's own.
ORT_MESSAGES = {
    "is not a registered function/op": (
        "provide that operator in a library; one that is defined in Python cannot be cached"
    ),
    "Please install TensorRT": "install TensorRT, or leave it out; ORT's fallback is cached anyway",
}

_BY_STATE = {
    "building": f"a later start hits; if the job's container ends with the app, {_WAIT}",
    "failed": "remove the cause, and run `ortcache build MODEL`; the app works meanwhile",
    "bypassed": "the app works with a plain session; `ortcache doctor` checks the set-up",
}


def for_miss(state: str, reason: str | None) -> str | None:
    """Return this reason's remedy, or else the general one for the state. A hit has none."""
    return (for_reason(reason) or _BY_STATE[state]) if state in _BY_STATE else None


def for_reason(reason: str | None) -> str | None:
    rows = (REMEDIES | ORT_MESSAGES).items()
    return next((remedy for phrase, remedy in rows if phrase in (reason or "")), None)


def is_skipped(reason: str | None) -> bool:
    """Whether ortcache has chosen not to cache the model, because there is nothing to gain."""
    return any(phrase in (reason or "") for phrase in _SKIPPED)
