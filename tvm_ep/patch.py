"""Making the sessions that other libraries create run on TVM."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any

import onnxruntime

from tvm_ep import session as sessions
from tvm_ep.options import Options
from tvm_ep.provider import plugin
from tvm_ep.runtime.host import c_library
from tvm_ep.runtime.host.lock import ProcessLock

logger = logging.getLogger(__name__)

_CREATE = "_create_inference_session"  # ORT comes through it from __init__ and set_providers


class _Override:
    """Methods of ORT's session class, replaced while anything holds on to this.

    The class stays ORT's own, so `isinstance` and names imported before the patch keep working.
    """

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._make = make
        self._holders = 0
        self._before: dict[str, Any] = {}  # None for a method that the class inherits
        self._lock = ProcessLock()

    def hold(self) -> None:
        with self._lock:
            self._holders += 1
            for name, method in self._make().items() if self._holders == 1 else ():
                self._before[name] = vars(onnxruntime.InferenceSession).get(name)
                setattr(onnxruntime.InferenceSession, name, method)

    def let_go(self) -> None:
        with self._lock:
            self._holders -= 1
            while not self._holders and self._before:
                name, method = self._before.popitem()
                if method is None:
                    delattr(onnxruntime.InferenceSession, name)
                else:
                    setattr(onnxruntime.InferenceSession, name, method)


def _creating_on_tvm() -> dict[str, Any]:
    create_in_ort = getattr(onnxruntime.InferenceSession, _CREATE)
    return {_CREATE: lambda session, *args: _create_on_tvm(create_in_ort, session, *args)}


_creating = _Override(_creating_on_tvm)
_running = _Override(lambda: {name: sessions.controlled(name) for name in sessions.RUN_METHODS})
_patches: list["Patch"] = []  # the last one counts


class Patch:
    """In force from its creation until `undo`, or until the end of its `with` block."""

    def __init__(self, provider_options: dict[str, Any]) -> None:
        self._provider_options = provider_options
        _patches.append(self)
        _creating.hold()

    def undo(self) -> None:
        """Sessions that were created under the patch stay on TVM."""
        if self in _patches:
            _patches.remove(self)
            _creating.let_go()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_onnxruntime(**provider_options: Any) -> Patch:
    """Puts TVM first in every `onnxruntime.InferenceSession` that is created from now on.

    Call it, or use it in a `with` block. Such a session also has `report()`.
    """
    Options.parse(provider_options)
    register()
    return Patch(provider_options)


def register() -> None:
    """Lets ORT's own sessions name TVM among their providers."""
    if c_library.WHY_ABSENT:
        _drop_tvm_from_now_on()
    else:
        plugin.register()


@functools.cache
def _drop_tvm_from_now_on() -> None:
    """With no plugin to register, ORT would take the name for an error. So it never sees it."""
    create = getattr(onnxruntime.InferenceSession, _CREATE)

    def create_without_tvm(session: Any, providers: Any, options: Any, *rest: Any) -> None:
        names = [each[0] if isinstance(each, tuple) else each for each in providers or ()]
        if any(name in sessions.NAMES for name in names):
            chosen = sessions.pair_up(providers, options)
            sessions.create(session, functools.partial(create, session), chosen, *rest)
        else:
            create(session, providers, options, *rest)

    setattr(onnxruntime.InferenceSession, _CREATE, create_without_tvm)


def _create_on_tvm(
    create: Callable[..., None], session: Any, providers: Any, provider_options: Any, *rest: Any
) -> None:
    create_in_ort = functools.partial(create, session)
    newest = _patches[-1:]  # another thread may undo it
    if not newest or _is_exempt(session):
        create_in_ort(providers, provider_options, *rest)
        return

    others = sessions.pair_up(providers, provider_options)
    ours = dict(newest[0]._provider_options)
    for name in sessions.NAMES:
        ours.update(others.pop(name, {}))
    provider = sessions.create(session, create_in_ort, {sessions.NAMES[0]: ours, **others}, *rest)
    _running.hold()
    weakref.finalize(session, _running.let_go).atexit = False
    if provider is not None and not hasattr(type(session), "report"):
        session.report = provider.report


def _is_exempt(session: Any) -> bool:
    if isinstance(session, sessions.InferenceSession):
        return True  # it has chosen for itself
    options = session.get_session_options()
    if options is not None and options.optimized_model_filepath:
        logger.warning("not using TVM for a session that saves its optimised model, as ORT cannot")
        return True
    return options is not None and options.has_providers()
