"""ORT's session and its options, with a way to ask for TVM."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnxruntime

from tvm_ep.errors import OptionError, TvmEpError
from tvm_ep.options import Options, suggest
from tvm_ep.provider import absent, plugin, termination
from tvm_ep.provider.lazy import LazyProvider, importing_meanwhile
from tvm_ep.runtime.host import c_library, interruptions
from tvm_ep.runtime.host.lock import forks_held_off

if TYPE_CHECKING:
    from tvm_ep.report import Report

NAMES = ("tvm", "TvmExecutionProvider")
CPU = "CPUExecutionProvider"

_ORT_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")

ProviderOptions = Mapping[str, Any]
Providers = Sequence[str | tuple[str, ProviderOptions]]

RUN_METHODS = {
    "run": 3,
    "run_async": 5,
    "run_with_iobinding": 2,
    "run_with_ort_values": 3,
    "run_with_ortvaluevector": 1,
}
"""Those of ORT's session, and the position of `run_options` among the arguments of each."""


class SessionOptions(onnxruntime.SessionOptions):
    """ORT's options, and the provider for `tvm_ep.InferenceSession` to use."""

    __slots__ = ("provider", "provider_options")  # so that a misspelt name is an error

    def __init__(self) -> None:
        super().__init__()
        self.provider: str | None = None
        self.provider_options: dict[str, Any] = {}


def controlled(name: str) -> Callable[..., Any]:
    """One of `RUN_METHODS`, made to obey `terminate` and signal handlers inside a partition."""
    method, position = getattr(onnxruntime.InferenceSession, name), RUN_METHODS[name]

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run_options = args[position] if len(args) > position else kwargs.get("run_options")
        if run_options is not None:
            termination.watch(run_options)
        try:
            return method(*args, **kwargs)
        except Exception as error:
            interruptions.raise_held(error)
            raise

    return wrapper


class InferenceSession(onnxruntime.InferenceSession):
    """An ORT session that runs on TVM, and on ORT's CPU provider where TVM declines a node.

    It takes ORT's arguments, and `provider`, which is "tvm" unless `providers` or the session
    options choose otherwise. With `provider`, `provider_options` is that provider's dict.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | Sequence[ProviderOptions] | None = None,
        *,
        provider: str | None = None,
        **kwargs: Any,
    ) -> None:
        for keyword in kwargs:  # ORT ignores those that it does not know
            if keyword not in _ORT_KEYWORDS:
                known = ("provider", "providers", "provider_options", "sess_options")
                raise OptionError(f"unknown argument {keyword!r}; {suggest(keyword, known)}")
        self._provider: LazyProvider | absent.AbsentProvider | None = None
        chosen = _choose(provider, providers, provider_options, sess_options)
        super().__init__(path_or_bytes, sess_options, chosen, None, **kwargs)

    def report(self) -> "Report":
        """Where each node runs and why, with figures on kernels, memory and the cache."""
        if self._provider is None:
            raise TvmEpError(f"this session does not use TVM, but {self.get_providers()}")
        return self._provider.report()

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """As ORT's, which would ask each output for its name again in every run."""
        return self._run(output_names or self._output_names, input_feed, run_options)

    _run = controlled("run")
    run_async = controlled("run_async")
    run_with_iobinding = controlled("run_with_iobinding")
    run_with_ort_values = controlled("run_with_ort_values")
    run_with_ortvaluevector = controlled("run_with_ortvaluevector")

    def _create_inference_session(self, providers: Any, provider_options: Any, *rest: Any) -> None:
        """ORT comes through here both from `__init__` and from `set_providers`."""
        self._provider = None
        chosen = pair_up(providers, provider_options)
        self._provider = create(self, super()._create_inference_session, chosen, *rest)
        self._output_names = [output.name for output in self.get_outputs()]
        self._input_names = {each.name for each in self.get_inputs()}

    def _validate_input(self, feed_input_names: list[str]) -> None:
        """ORT's own check is quadratic in the inputs, of which a chat model has many."""
        if not self._input_names.issubset(feed_input_names):
            super()._validate_input(feed_input_names)


def create(
    session: onnxruntime.InferenceSession,
    create_in_ort: Callable[..., None],
    providers: Mapping[str, ProviderOptions],
    *rest: Any,
) -> LazyProvider | absent.AbsentProvider | None:
    """Has ORT build the session, and returns our provider if it is among the session's."""
    session.disable_fallback()  # or ORT answers an error with a quiet run on the CPU
    options = session.get_session_options() or onnxruntime.SessionOptions()
    listed = {name: dict(each) for name, each in providers.items()}
    with forks_held_off():  # It may import. Bad options raise before a large model is loaded.
        ours = [Options.parse(listed[name]) for name in listed.keys() & NAMES]
    if c_library.WHY_ABSENT:
        others = [pair for pair in listed.items() if pair[0] not in NAMES]
        if len(others) == len(listed):
            create_in_ort(others, None, *rest)
            return None
        without_tvm = functools.partial(create_in_ort, others or [(CPU, {})], None, *rest)
        absent.create_without_tvm(without_tvm, functools.partial(_is_set, options))
        return absent.AbsentProvider(session._model_path or session._model_bytes)

    plugin.register()
    # Unlisted, the CPU provider warns when it gets a node. Listed, it must be allowed to get one.
    if listed and not _is_set(options, "session.disable_cpu_ep_fallback"):
        listed.setdefault(CPU, {})

    with plugin.linking(options.intra_op_num_threads) as link, termination.watch_load(options):
        try:
            with importing_meanwhile(any(not each.trust_context for each in ours)):
                create_in_ort(list(listed.items()), None, *rest)
        except Exception as error:
            interruptions.raise_held(error)
            if link.option_error:
                raise OptionError(link.option_error) from None
            raise
    return link.provider


def pair_up(
    providers: Providers | None, provider_options: Sequence[ProviderOptions] | None
) -> dict[str, ProviderOptions]:
    """Each provider's options, from either of ORT's two ways to give them."""
    if isinstance(providers, str):
        raise OptionError(f"providers must be a list; for one, write provider={providers!r}")
    providers = providers or ()
    pairs = [(each, {}) if isinstance(each, str) else each for each in providers]
    if provider_options:
        if isinstance(provider_options, Mapping) or len(provider_options) != len(pairs):
            raise OptionError("provider_options must be a list, with a dict for each of providers")
        pairs = [(name, each) for (name, _), each in zip(pairs, provider_options, strict=True)]

    paired: dict[str, ProviderOptions] = {}
    for name, options in pairs:
        paired.setdefault(name, options)  # ORT too keeps the first of a repeated name
    return paired


def _choose(
    provider: str | None,
    providers: Providers | None,
    provider_options: Any,
    sess_options: onnxruntime.SessionOptions | None,
) -> Providers:
    if provider is not None and providers:
        raise OptionError("give either provider or providers, not both")
    if not providers:
        provider = provider or getattr(sess_options, "provider", None)
        if provider is None and sess_options is not None and sess_options.has_providers():
            return []  # chosen with add_provider_for_devices
        providers = [NAMES[0] if provider is None else provider]
        if not provider_options or isinstance(provider_options, Mapping):
            from_options = getattr(sess_options, "provider_options", None) or {}
            provider_options = [{**from_options, **(provider_options or {})}]
    elif isinstance(provider_options, Mapping) and len(providers) == 1:
        provider_options = [provider_options]
    return [(_known(name), each) for name, each in pair_up(providers, provider_options).items()]


def _known(name: str) -> str:
    """The provider's name as ORT spells it. ORT itself would only warn, and use the CPU."""
    names = (*NAMES, *onnxruntime.get_all_providers(), *onnxruntime.get_available_providers())
    spellings = {each.lower(): each for each in names} | {"cpu": CPU}
    if not isinstance(name, str) or name.lower() not in spellings:
        raise OptionError(f"unknown provider {name!r}; {suggest(name, (*NAMES, CPU))}")
    return spellings[name.lower()]


def _is_set(options: onnxruntime.SessionOptions, key: str) -> bool:
    try:
        return options.get_session_config_entry(key) == "1"
    except RuntimeError:  # not set
        return False
