"""Turn `--input` files and `--shape` arguments into the arrays that a model is run on."""

import collections
import logging
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from tvm_ep.cli.signature import Input
from tvm_ep.errors import InvalidInputError
from tvm_ep.options import suggest

logger = logging.getLogger(__name__)

Feeds = dict[str, np.ndarray]
Shape = tuple[int, ...]
Signature = Mapping[str, Input]


class MissingShapeError(InvalidInputError):
    """An input has a free dimension that no argument sets."""


def make_feeds(inputs: Signature, shapes: list[str] | None, files: list[str] | None) -> Feeds:
    first, *others = make_feed_sets(inputs, shapes, files)
    if others:
        raise InvalidInputError("an input or dimension is given twice; only `tune` takes several")
    return first


def make_feed_sets(
    inputs: Signature, shapes: list[str] | None, files: list[str] | None, seed: int = 0
) -> list[Feeds]:
    """A name that is given n times makes n sets. One that is given once holds for them all."""
    given: dict[str, list[Shape | np.ndarray]] = collections.defaultdict(list)
    for argument in files or []:
        for name, array in _read_file(inputs, argument).items():
            given[name].append(array)
    for argument in shapes or []:
        name, shape = _read_shape(inputs, argument)
        given[name].append(shape)
    if files and not shapes:  # making up the rest would hide that the user left one out
        _require_all(inputs, given)
    count = max(map(len, given.values()), default=1)
    for name, values in given.items():
        if len(values) not in (1, count):
            raise InvalidInputError(f"'{name}' is given {len(values)} times; give it 1 or {count}")
    return [
        _complete(inputs, {name: each[index % len(each)] for name, each in given.items()}, seed)
        for index in range(count)
    ]


def parse_shape(text: str) -> Shape:
    """1x3x224x224, 1,3,224,224, [1 3 224 224], (1, 3) and the like. [] is a scalar."""
    inside = text.strip().lstrip("[(").rstrip("]), ").strip()
    sizes = re.split(r"\s*[xX\u00d7*,]\s*|\s+", inside) if inside else []
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise InvalidInputError(f"'{text}' is not a shape; write whole numbers, as in 1x3x224x224")
    return tuple(map(int, sizes))


def _read_shape(inputs: Signature, argument: str) -> tuple[str, Shape]:
    name, _, text = argument.rpartition("=")
    name = name if name in inputs else name.strip()
    name = name or _only_input(inputs, f"--shape {argument}")
    shapes = (each.shape or () for each in inputs.values())
    dimensions = [size for shape in shapes for size in shape if isinstance(size, str)]
    _require_known(name, [*inputs, *dimensions], "input or dimension", "--shape")
    shape = parse_shape(text)
    if name not in inputs and len(shape) != 1:
        raise InvalidInputError(f"--shape {argument}: '{name}' is a dimension, so give one number")
    return name, shape


def _read_file(inputs: Signature, argument: str) -> Feeds:
    name, _, path = ("", "", argument) if Path(argument).exists() else argument.partition("=")
    name, path = (name, path) if path else ("", argument)
    try:
        with Path(path).expanduser().open("rb") as file:
            loaded = np.load(file)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidInputError(f"{path} is not an .npy or .npz file of plain arrays") from error
    if name and len(arrays) != 1:
        raise InvalidInputError(f"{path} holds {len(arrays)} arrays; give it without '{name}='")
    if name or list(arrays) in ([""], ["arr_0"]):  # the latter is np.savez's name for no name
        (array,) = arrays.values()
        arrays = {name or _only_input(inputs, path): array}
    for name, array in arrays.items():
        _require_known(name, inputs, "input", path)
        arrays[name] = _as_declared(inputs[name], array, path)
    return arrays


def _only_input(inputs: Signature, context: str) -> str:
    required = [name for name, each in inputs.items() if not each.optional]
    if len(required) != 1:
        raise InvalidInputError(f"{context}: put NAME= before it; the inputs are {_list(required)}")
    return required[0]


def _require_known(name: str, known: Iterable[str], kind: str, context: str) -> None:
    if name not in (known := list(known)):
        hint = suggest(name, known)
        raise InvalidInputError(f"{context}: the model has no {kind} '{name}'; {hint}")


def _require_all(inputs: Signature, given: Iterable[str]) -> None:
    if missing := [name for name, each in inputs.items() if not (each.optional or name in given)]:
        raise InvalidInputError(
            f"no values for {_list(missing)}; give them with --input, or make some up with --shape"
        )


def _as_declared(declared: Input, array: np.ndarray, path: str) -> np.ndarray:
    found = getattr(array, "dtype", "not an array")  # an .npz can hold other files
    is_text = declared.dtype == np.dtype(object) and getattr(found, "kind", "") == "U"
    if declared.dtype is not None and (is_text or declared.dtype == found):
        return array
    if declared.dtype is not None and (cast := _cast(array, declared.dtype)) is not None:
        logger.warning("%s: cast '%s' from %s to %s", path, declared.name, found, declared.dtype)
        return cast
    needed = declared.dtype or "a sequence or a map"
    raise InvalidInputError(f"{path}: '{declared.name}' is {found}, but must be {needed}")


def _cast(array: object, dtype: np.dtype) -> np.ndarray | None:
    """None if it would do more than round floats. Bytes may be pixels that were never scaled."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        return None
    if dtype.kind not in "fiub" or array.itemsize == 1:
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    is_same = np.isfinite(cast) == np.isfinite(array) if dtype.kind == "f" else cast == array
    return cast if np.all(is_same) else None


def _complete(inputs: Signature, given: Mapping[str, Shape | np.ndarray], seed: int) -> Feeds:
    sizes: dict[str, int] = {}
    for name, source in given.items():
        shape = source if isinstance(source, tuple) else source.shape
        if name in inputs:
            sizes = _named_sizes(inputs[name], shape) | sizes
        else:
            sizes[name] = shape[0]
    rng, feeds = np.random.default_rng(seed), {}
    for name, declared in inputs.items():
        if isinstance(value := given.get(name), np.ndarray):
            feeds[name] = value
        elif value is not None or not declared.optional:
            feeds[name] = _made_up(
                declared, _resolve(declared, sizes) if value is None else value, rng
            )
    return feeds


def _named_sizes(declared: Input, shape: Shape) -> dict[str, int]:
    if declared.shape is None:
        return {}
    pairs = list(zip(declared.shape, shape, strict=False))
    fits = all(want == got for want, got in pairs if isinstance(want, int))
    if len(shape) != len(declared.shape) or not fits:
        got = " x ".join(map(str, shape)) or "a scalar"
        expected = declared.describe_shape()
        raise InvalidInputError(f"the input '{declared.name}' is {got}, but must be {expected}")
    return {want: got for want, got in pairs if isinstance(want, str)}


def _resolve(declared: Input, sizes: Mapping[str, int]) -> Shape:
    shape = [sizes.get(size) if isinstance(size, str) else size for size in declared.shape or ()]
    if declared.dtype is None:
        raise MissingShapeError(f"the input '{declared.name}' is not a tensor; use the Python API")
    if declared.shape is None or None in shape:
        example = "x".join("1" if size is None else str(size) for size in shape) or "1x3"
        raise MissingShapeError(
            f"the input '{declared.name}' needs a shape ({declared.describe_shape()}); "
            f"give one, as in --shape {declared.name}={example}"
        )
    return tuple(size or 0 for size in shape)


def _made_up(declared: Input, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    dtype = np.dtype(declared.dtype)
    try:
        if dtype.kind == "f":
            return np.asarray(rng.standard_normal(shape, np.float32), dtype)
        if dtype.kind in "iu" and dtype.itemsize == 1:  # pixels, or quantised values
            return np.asarray(rng.integers(0, 128, shape), dtype)
        # One is valid as an index, a mask, a length and a divisor.
        return np.full(shape, "1" if dtype.kind == "O" else 1, dtype)
    except (MemoryError, ValueError) as error:
        raise InvalidInputError(f"the input '{declared.name}' is too large: {error}") from error


def _list(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in dict.fromkeys(names)) or "none"
