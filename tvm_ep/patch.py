"""Making the sessions that other libraries create run on TVM."""

import functools
import logging
from typing import Any

import onnxruntime

from tvm_ep import session as sessions
from tvm_ep.options import Options
from tvm_ep.provider import plugin

logger = logging.getLogger(__name__)

# The class stays ORT's own, so `isinstance` and names imported before the patch keep working.
_create_in_ort = onnxruntime.InferenceSession._create_inference_session
_patches: list["Patch"] = []  # the last one counts


class Patch:
    """In force from its creation until `undo`, or until the end of its `with` block."""

    def __init__(self, provider_options: dict[str, Any]) -> None:
        self._provider_options = provider_options
        _patches.append(self)
        onnxruntime.InferenceSession._create_inference_session = _create_on_tvm

    def undo(self) -> None:
        """Sessions that were created under the patch stay on TVM."""
        if self in _patches:
            _patches.remove(self)
        if not _patches:
            onnxruntime.InferenceSession._create_inference_session = _create_in_ort

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_onnxruntime(**provider_options: Any) -> Patch:
    """Puts TVM first in every `onnxruntime.InferenceSession` that is created from now on.

    Call it, or use it in a `with` block. Such a session also has `report()`.
    """
    Options.parse(provider_options)
    plugin.register()
    return Patch(provider_options)


def _create_on_tvm(session: Any, providers: Any, provider_options: Any, *rest: Any) -> None:
    create_in_ort = functools.partial(_create_in_ort, session)
    newest = _patches[-1:]  # another thread may undo it
    if not newest or _is_exempt(session):
        create_in_ort(providers, provider_options, *rest)
        return

    others = sessions.pair_up(providers, provider_options)
    ours = dict(newest[0]._provider_options)
    for name in sessions.NAMES:
        ours.update(others.pop(name, {}))
    provider = sessions.create(session, create_in_ort, {sessions.NAMES[0]: ours, **others}, *rest)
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
