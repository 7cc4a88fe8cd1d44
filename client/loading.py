"""``lookup`` and ``session``: ask, and then load the artifact or else the source.

We step in below the constructor, where it creates the native session. So whoever subclasses or
wraps it, before us or after, sees the app's own path and options, and we see the final ones.
"""

from __future__ import annotations

import os
from time import perf_counter, thread_time

from ortcache import binding, first_run, notices, outcome, views
from ortcache.asking import CHANGED, Question, bypass, check_wait
from ortcache.creation import Creation
from ortcache.guest import let_through
from ortcache.protocol import OrtcacheError, miss, one_line
from ortcache.result import Lookup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from onnxruntime import InferenceSession, SessionOptions

    from ortcache.asking import ProviderOptions, Providers, Reply

    Model = str | bytes | os.PathLike[str]

_REPLACED = "something else has taken the place of onnxruntime's own way to create a session"
_CREATE = binding.CREATE

# The seconds that importing us took, which the first hit pays out of what it saves.
unpaid: list[float] = []
# The ids of the sessions whose constructor is running under a SessionCall.
_constructing: set[int] = set()


def lookup(
    path_or_bytes: Model,
    sess_options: SessionOptions | None = None,
    providers: Providers = None,
    provider_options: ProviderOptions = None,
    *,
    wait: bool | float = False,
    recipe: str | None = None,
    **kwargs: Any,
) -> Lookup:
    """Ask how this session would be served, and have it built if need be. Loads nothing.

    ``wait`` is how long to wait for a build: True, False, or seconds.
    """
    check_wait(wait)
    call = Question(kwargs, wait, recipe)
    found = call.ask(path_or_bytes, sess_options, providers, provider_options, hold=False)
    found = call.with_bundles_reason(outcome.of_miss(found, None, None))
    outcome.report(found, call.described, is_session=False)
    notices.warn_if_unrecorded(sess_options)
    return _result(found)


def session(
    path_or_bytes: Model,
    sess_options: SessionOptions | None = None,
    providers: Providers = None,
    provider_options: ProviderOptions = None,
    *,
    wait: bool | float | None = None,
    recipe: str | None = None,
    **kwargs: Any,
) -> InferenceSession:
    """``onnxruntime.InferenceSession``, from the cache if it can be.

    The session's ``ortcache`` attribute is the Lookup that says how it was served. By default
    this waits for a compiling provider's build, which the app would only do a second time,
    and not for a CPU build.
    """
    from onnxruntime import InferenceSession

    check_wait(wait)
    given = {
        "sess_options": sess_options,
        "providers": providers,
        "provider_options": provider_options,
    }
    given = {name: value for name, value in given.items() if value is not None} | kwargs
    call = SessionCall(kwargs, wait, recipe)
    own_class = binding.session_class()
    is_class = issubclass(type(InferenceSession), type)  # a proxy would fool isinstance
    if is_class and own_class and issubclass(InferenceSession, own_class):
        made = InferenceSession.__new__(InferenceSession)
        call.construct(made, lambda: made.__init__(path_or_bytes, **given))
    else:
        made = InferenceSession(path_or_bytes, **given)
        call.tell(made)
    notices.warn_if_unrecorded(sess_options)
    return made


def is_intercepted(made: Any) -> bool:
    return id(made) in _constructing


def unserved(reason: str) -> Lookup:
    return _result(miss(reason))


class _Interrupted(BaseException):
    """Carries the app's own exception past the constructor, which would blame a provider."""


class SessionCall(Question):
    """One call for a session."""

    def __init__(self, kwargs: dict[str, Any], wait: Any, recipe: str | None) -> None:
        super().__init__(kwargs, wait, recipe)
        self.reply = bypass(_REPLACED)
        self.cpu_before = thread_time()
        self.is_recipe_applied = False

    def construct(self, made: Any, constructor: Callable[[], None]) -> None:
        """Call the constructor of ``made``, with our step in the place of ORT's for once."""

        def create(*args: Any, **kwargs: Any) -> None:
            del vars(made)[_CREATE]
            self._create(made, *args, **kwargs)

        attributes = getattr(made, "__dict__", {})
        if part := binding.unknown_part(binding.session_class()):
            self.reply = bypass(f"this onnxruntime has changed {part}; upgrade ortcache")
        else:
            attributes[_CREATE] = create
        _constructing.add(id(made))
        try:
            constructor()
        except _Interrupted as carrier:
            raise carrier.args[0] from None
        finally:
            _constructing.discard(id(made))
            attributes.pop(_CREATE, None)
        self.tell(made)

    def tell(self, made: Any) -> None:
        reply = self.reply
        if self.recipe and not self.is_recipe_applied:
            notices.warn(f"the recipe {self.recipe!r} is not applied: {reply['reason']}")
        if reply.get("warning"):
            notices.warn_of_defect(reply["warning"])
        # Under install(), a function in the place of the class may have led to a cached session.
        if reply["reason"] == _REPLACED and "ortcache" in getattr(made, "__dict__", ()):
            return
        if reply["state"] != "hit":
            is_optional = self.wait is None and "warning" not in reply
            # Not the time on the clock, which a busy machine or a cold disk would stretch.
            seconds = max(0, thread_time() - self.cpu_before) if is_optional else None
            reply = self.missed(reply, seconds)
        elif reply.get("alone"):
            outcome.start_daemon()
        reply = self.with_bundles_reason(reply)
        outcome.report(reply, self.described, is_session=True)
        if hasattr(made, "__dict__"):
            vars(made)["ortcache"] = _result(reply)

    def _create(
        self,
        made: Any,
        providers: Providers,
        provider_options: ProviderOptions,
        disabled_optimizers: Any = None,
    ) -> None:
        create = getattr(made, _CREATE)
        if binding.is_wrapped(create):
            create(providers, provider_options, disabled_optimizers)
            return
        rest = (disabled_optimizers and set(disabled_optimizers),)  # it may be an iterator
        # As they are now, after whatever has wrapped the constructor.
        self.kwargs = self.kwargs | {
            "disabled_optimizers": rest[0],
            "read_config_from_model": made._read_config_from_model,
        }
        creation, started = (
            Creation(made, create, providers, provider_options, rest),
            perf_counter(),
        )
        try:
            reply = self._ask_for(creation)
            while "bundle" in reply and not self._load_bundled(creation, reply):
                reply = self._ask_for(creation)
        except (ValueError, RuntimeError) as error:
            raise _Interrupted(error) from None
        finally:
            if self.search:
                self.search.end()
        self.reply, self.is_recipe_applied = reply, "source_options" in reply
        if "bundle" in reply:
            return
        if "in_use" in reply:
            creation.hold(reply["holds"], reply["in_use"])
        if "loan" in reply:
            self._load_with_loan(creation)
        elif reply["state"] != "hit" or not self._load_hit(creation, started):
            self._load_source(creation)
        creation.finish()

    def _ask_for(self, creation: Creation, method: str = "lookup") -> Reply:
        model = os.fsdecode(creation.source) if creation.source else creation.bytes
        given = creation.provider_options
        return self.ask(model, creation.sess_options, creation.providers, given, True, method)

    def _load_bundled(self, creation: Creation, reply: Reply) -> bool:
        assert self.search
        failure = None
        try:
            creation.load_artifact(reply)
        except Exception as error:
            let_through(failure := error)
        if self.search.confirm(failure):
            creation.show(reply.get("source_options"))
            return True
        creation.undo()
        return False

    def _load_source(self, creation: Creation) -> None:
        self.cpu_before = thread_time()
        if recipes := self.reply.get("source_options"):
            creation.load(creation.source or self.reply["path"], recipes)
            creation.show(recipes)
        else:
            creation.load_plainly()

    def _load_with_loan(self, creation: Creation) -> None:
        reply, loan = self.reply, self.reply["loan"]
        told, problem = {"path": reply["path"], "key": loan["key"]}, None
        creation.hold(reply["holds"], loan["folder"])
        outcome.tell("loaded", told)
        try:
            creation.load(creation.source or reply["path"], loan["load_options"])
        except Exception as error:
            let_through(error)
            if not loan["is_filled"]:
                raise  # as it would without us
            problem = f"the provider's folder did not load: {one_line(error)}"
        if not (problem or views.differing(loan["files"])):
            creation.show(reply.get("source_options"))
            return
        creation.undo(loan["folder"])
        self.reply = reply | miss(problem or CHANGED)
        self._load_source(creation)
        # Only now is it clear that the folder was to blame.
        if problem:
            outcome.tell("loaded", told | {"error": problem})

    def _load_hit(self, creation: Creation, started: float) -> bool:
        reply = self.reply
        told = {name: reply[name] for name in ("path", "key", "alone") if name in reply}
        try:
            self._load_artifact(creation)
        except Exception as error:
            creation.undo(reply["folder"])
            let_through(error)
            outcome.tell("loaded", told | {"error": one_line(error)})
            self.reply = reply | miss(f"the artifact did not load: {one_line(error)}")
            return False
        if self.reply is reply and (reply["plain_seconds"] or "alone" in reply):
            reply["saved"] = reply["plain_seconds"] - (perf_counter() - started) - sum(unpaid)
            unpaid.clear()
            outcome.tell("loaded", told | {"saved": reply["saved"]})
        return True

    def _load_artifact(self, creation: Creation) -> None:
        reply = self.reply
        marked = first_run.mark(reply)
        try:
            creation.hold(reply["holds"], reply["folder"])
            creation.load_artifact(reply)
        finally:
            first_run.unmark(marked)
        if before := reply["confirm"]:
            # Here ORT read the source itself, which may have changed since the answer.
            after = self._ask_for(creation, "peek").get("confirm")
            if not after or after["source"] != before["source"]:
                raise OrtcacheError(CHANGED)
            if after != before:
                self.reply = reply | miss("the provider compiled the model again despite its cache")
        creation.show(reply.get("source_options"))
        first_run.watch(
            creation.made._sess,
            {name: reply[name] for name in ("key", "holds", "marks", "token") if name in reply},
        )


def _result(reply: Reply) -> Lookup:
    return Lookup(reply["state"], reply["artifact"], reply["load_options"], reply["reason"])
