"""Times the tabular models against ORT, and against the two libraries' own compiled predictors."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
import onnxruntime
import typer

from benchmarks import arguments, tabular, zoo
from benchmarks.closeness import assert_close
from tvm_ep.measure import sessions, timing

Predictor = Callable[[np.ndarray], object]

_ROWS_IN_A_TURN = 1000  # a CPU learns the branches of a few rows, so each call gets others


def _session(session: onnxruntime.InferenceSession) -> Predictor:
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})


def _peers(name: str, threads: int) -> dict[str, Predictor]:
    if name == "xgboost":
        import xgboost

        booster = xgboost.Booster({"nthread": threads}, model_file=zoo.folder() / "xgboost.json")
        return {"XGBoost": booster.inplace_predict}
    if name == "lightgbm":
        import lleaves

        model = lleaves.Model(str(zoo.folder() / "lightgbm.txt"))
        model.compile(cache=str(zoo.folder() / "lightgbm.lleaves"))
        return {"lleaves": partial(model.predict, n_jobs=threads)}
    return {}


def _each(predict: Predictor, batches: list[np.ndarray]) -> None:
    for batch in batches:
        predict(batch)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(tabular.MODELS))] = None,
    threads: arguments.Threads = 1,
    rows: Annotated[list[int] | None, typer.Option(min=1, help="In a call. Repeatable.")] = None,
    peers: Annotated[bool, typer.Option(help="Also XGBoost, and lleaves: a long compile.")] = False,
    option: arguments.ProviderOptions = None,
) -> None:
    """Time tree ensembles and a scikit-learn pipeline, on 10,000 rows and on one."""
    for name in names or tabular.MODELS:
        if name not in tabular.MODELS:
            raise typer.BadParameter(f"no model {name!r}; there are {', '.join(tabular.MODELS)}")
        path = tabular.path(name)
        theirs = _session(sessions.on_cpu(path, threads))
        ours = _session(sessions.on_tvm(path, threads, arguments.provider_options(option)))
        contenders = {"ORT": theirs, "tvm_ep": ours} | (_peers(name, threads) if peers else {})
        for count in rows or (10_000, 1):
            calls = max(_ROWS_IN_A_TURN // count, 1)
            batches = np.split(tabular.rows(name, calls * count), calls)
            assert_close(ours(batches[0])[-1], theirs(batches[0])[-1], name=name)
            runs = {key: partial(_each, each, batches) for key, each in contenders.items()}
            timings = timing.compare(runs, rounds=5, turn_s=0.03, warmup=1).timings
            figures = (
                f"{key} {each.median_ms * 1e3 / calls:.1f} µs ({each.speedup:.2f})"
                for key, each in timings.items()
            )
            print(f"{name}, {count} row(s): {', '.join(figures)}", flush=True)
