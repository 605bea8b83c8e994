"""Claims and programs: from the cache, or else from the compiler, which is imported only then."""

import dataclasses
import json
import logging
import time
from collections.abc import Mapping, Sequence

import onnx

from tvm_ep.build import claims
from tvm_ep.build.progress import compile_progress
from tvm_ep.compiler.settings import Settings
from tvm_ep.errors import CompileError, CompileForbiddenError
from tvm_ep.options import Options
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.host.lock import ProcessLock, forks_held_off
from tvm_ep.runtime.loading import library
from tvm_ep.runtime.program.program import Program
from tvm_ep.runtime.program.recipe import Array
from tvm_ep.runtime.storage.cache import Cache
from tvm_ep.runtime.storage.digest import digest, toolchain
from tvm_ep.runtime.tuning import tuning_log

logger = logging.getLogger(__name__)

_compiler_lock = ProcessLock()  # TVM's builders and pass contexts are not made for threads


class Builder:
    """Serves one session, and counts for its report."""

    def __init__(self, options: Options, for_export: bool, may_compile: bool = True) -> None:
        self.compiles = 0
        self.cache_hits = 0
        self._options = options
        self._for_export = for_export
        self._broken_assumptions: set[str] = set()
        self._may_compile = may_compile
        self._cache = Cache(options.cache_dir)

    def claims(
        self,
        model: onnx.ModelProto,
        obstacles: Mapping[int, str],
        *,
        numbers: Sequence[int] = (),
        greedy: bool,
    ) -> claims.Claims:
        exclude = self._options.exclude_ops

        def decide() -> claims.Claims:
            with _compiler_lock, forks_held_off():  # it imports
                self._check_target()
                return claims.decide(model, obstacles, exclude, numbers=numbers, greedy=greedy)

        facts = repr((sorted(exclude), self._options.target, obstacles, numbers, greedy))
        key = digest("claims", toolchain(), facts, _serialise(model))
        return self._cache.get_or_make(key, claims.Claims, decide)

    def program(self, models: Sequence[onnx.ModelProto], settings: Settings) -> Program:
        """The program with an entry for each of those partitions."""
        return self._get("program", models, settings, example=None)[0]

    def variant(
        self,
        model: onnx.ModelProto,
        settings: Settings,
        label: int | str,
        example: Mapping[str, Array],
    ) -> tuple[Program, bool]:
        """A partition's next variant, and whether it was made for this example.

        The cache numbers variants in the order in which they were first needed, as only running
        its guards tells which inputs a variant fits. So a cached one may not fit the example,
        unless the label is a text that stands for the example.
        """
        self.require_permission("these inputs need code that the session does not have")
        program, is_new = self._get(f"variant {label}", [model], settings, example)
        if is_new:
            self._warn_of_variant(model, settings, example)
        return program, is_new

    def _warn_of_variant(
        self, model: onnx.ModelProto, settings: Settings, example: Mapping[str, Array]
    ) -> None:
        """Warns once of each assumption that has made a run wait for the compiler."""
        with _compiler_lock, forks_held_off():
            from tvm_ep.compiler.frontend.explanations import broken_assumption

            assumption = broken_assumption(model, settings, example)
        if assumption not in self._broken_assumptions:
            self._broken_assumptions.add(assumption)
            logger.warning(
                "a run had to wait for a compile, since the session's code assumed that %s. To "
                "compile ahead, run such inputs once with the same cache_dir, which keeps the "
                "code, or fix the model's shapes with the options input_names and input_shapes",
                assumption,
            )

    def edge_variants(self, model: onnx.ModelProto, settings: Settings) -> list[Program]:
        """Variants for the everyday inputs that the partition's general code does not take."""
        with _compiler_lock, forks_held_off():
            from tvm_ep.compiler.frontend.edge_cases import edge_cases

            examples = edge_cases(model, settings)
        programs = []
        for number, example in enumerate(examples):
            try:
                programs.append(self._get(f"edge case {number}", [model], settings, example)[0])
            except CompileError as error:
                logger.warning("the context model will lack the code for some shapes: %s", error)
        return programs

    def require_permission(self, why: str) -> None:
        if not self._may_compile:
            raise CompileForbiddenError(
                f"it needs to compile, and session.disable_model_compile is set ({why})"
            )

    def retargeted(self, settings: Settings, target: str) -> Settings:
        knobs = tuning_log.knobs_for(self._options.tuning_file_path, target)
        return dataclasses.replace(settings, target=target, knobs=knobs)

    def _check_target(self) -> None:
        """Refuses a bad target before a long compile, and even if we then claim nothing."""
        if self._options.target:
            from tvm_ep.compiler.cpu.target import resolve_target

            target = resolve_target(self._options.target)
            if not self._for_export:
                library.require_runnable(target.architecture, target.features)

    def _get(
        self,
        role: str,
        models: Sequence[onnx.ModelProto],
        settings: Settings,
        example: Mapping[str, Array] | None,
    ) -> tuple[Program, bool]:
        compiled = False

        def make() -> Program:
            nonlocal compiled
            compiled = True
            return _compile(models, settings, example)

        key = digest(role, toolchain(), _describe(settings), *map(_serialise, models))
        program = self._cache.get_or_make(key, Program, make)
        self.compiles += compiled
        self.cache_hits += not compiled
        return program, compiled


def _compile(
    models: Sequence[onnx.ModelProto], settings: Settings, example: Mapping[str, Array] | None
) -> Program:
    with _compiler_lock, compile_progress() as progress:
        start = time.monotonic()
        with forks_held_off():
            from tvm_ep.compiler import pipeline

        sources = [pipeline.PartitionSource(model, example) for model in models]
        program = pipeline.compile_program(sources, settings, progress)
    what = f"{len(models)} partition(s)" if example is None else "a variant"
    logger.info("compiled %s in %.1f s", what, time.monotonic() - start)
    return program


def _serialise(model: onnx.ModelProto) -> bytes:
    return model.SerializeToString(deterministic=True)


def _describe(settings: Settings) -> str:
    host = cpu.host()
    facts = dataclasses.asdict(settings), host.architecture, host.model, sorted(host.features)
    return json.dumps(facts, sort_keys=True)
