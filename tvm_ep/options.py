"""The provider's options. docs/options.md describes each."""

import ast
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tvm_ep.errors import OptionError

if TYPE_CHECKING:
    from pathlib import Path

logger = logging.getLogger(__name__)

_RETIRED = {
    "so_folder": "compiled code is cached (see cache_dir), and `tvm-ep compile` makes a model "
    "that needs no compiler",
    "check_hash": "cache entries and context files are always checked",
    "hash_file_path": "cache entries and context files carry their own checksums",
    "target_host": "the host is the target, so set target",
    "opt_level": "every optimisation is always on",
    "to_nhwc": "the compiler chooses layouts itself",
    "tuning_type": "there is one kind of log, which `tvm-ep tune` writes for tuning_file_path",
}
"""The options of ORT's removed TVM provider that mean nothing here, and what replaces them."""

CODE_OPTIONS = ("executor", "weight_dtype", "profile", "matmul_precision")
"""The options that shape code, and that a context model hands on to the sessions that load it."""


@dataclass(frozen=True)
class Options:
    executor: str = "graph"
    set_output_zero_copy: bool = True
    target: str = ""
    freeze_weights: bool = True
    input_names: tuple[str, ...] = ()
    input_shapes: tuple[tuple[int, ...], ...] = ()
    exclude_ops: tuple[str, ...] = ()
    tuning_file_path: "Path | None" = None
    cache_dir: "Path | None" = None
    trust_context: bool = False
    weight_dtype: str = "float32"
    profile: bool = False
    matmul_precision: str = "highest"
    given: frozenset[str] = field(default=frozenset(), compare=False)  # not left to their defaults

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> "Options":
        """ORT turns every value into a string, so a Python value is read from its `str`."""
        parsed = {}
        for name, value in values.items():
            if name in _RETIRED:
                continue
            if name not in _PARSERS:
                raise OptionError(f"unknown provider option {name!r}; {suggest(name, _PARSERS)}")
            if (text := str(value).strip()) in ("", "None"):
                continue
            try:
                parsed[name] = _PARSERS[name](text)
            except ValueError as error:
                raise OptionError(f"provider option {name} cannot be {text!r}: {error}") from None

        options = cls(**parsed, given=frozenset(parsed))
        if len(options.input_names) != len(options.input_shapes):
            raise OptionError(
                f"input_names has {len(options.input_names)} names and input_shapes has "
                f"{len(options.input_shapes)} shapes; give one shape for each name"
            )
        return options


def warn_about_retired(names: Iterable[str]) -> None:
    for name in names:
        if name in _RETIRED:
            logger.warning("the provider option %s is ignored: %s", name, _RETIRED[name])


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of an error message about a word that is not among the choices."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(word).lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[nearest[0]]!r}?"
    return f"choose from {', '.join(by_lower_case.values())}"


def _keyword(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"it must be {' or '.join(choices)}")
        return text.lower()

    return parse


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("it must be true or false")
    return text.lower() in ("true", "1")


def _literal(text: str) -> Any:
    """The Python value that prints as this text, or None."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _names(text: str) -> tuple[str, ...]:
    value = _literal(text)
    if isinstance(value, list | tuple | set) and all(isinstance(name, str) for name in value):
        return tuple(sorted(value) if isinstance(value, set) else value)
    return tuple(text.replace(",", " ").split())


def _shapes(text: str) -> tuple[tuple[int, ...], ...]:
    value = _literal(text)
    if (
        isinstance(value, list | tuple)
        and value
        and all(isinstance(s, list | tuple) for s in value)
    ):
        text = " ".join(str(list(shape)) for shape in value)
    if not re.fullmatch(r"(\[[0-9\s,]*\][\s,]*)+", text):
        raise ValueError("write one shape for each input, as in '[1 3 224 224] [1 2]'")
    shapes = re.findall(r"\[(.*?)\]", text, re.DOTALL)
    return tuple(tuple(map(int, shape.replace(",", " ").split())) for shape in shapes)


def _target(text: str) -> str:
    if isinstance(value := _literal(text), dict):
        return json.dumps(value, sort_keys=True, default=str)
    return "" if text.lower() in ("host", "native", "cpu") else text


def _path(text: str) -> "Path":
    from pathlib import Path  # it takes a quarter as long as loading a context model

    try:
        return Path(text).expanduser().absolute()  # a variant may be compiled after a chdir
    except RuntimeError:
        raise ValueError("there is no such home folder") from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    "executor": _keyword("graph", "vm"),
    "set_output_zero_copy": _flag,
    "target": _target,
    "freeze_weights": _flag,
    "input_names": _names,
    "input_shapes": _shapes,
    "exclude_ops": _names,
    "tuning_file_path": _path,
    "cache_dir": _path,
    "trust_context": _flag,
    "weight_dtype": _keyword("float32", "float16"),
    "profile": _flag,
    "matmul_precision": _keyword("highest", "high", "medium"),
}
