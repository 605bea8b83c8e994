"""Tree ensembles and pipelines, as their usual converters write them, and seeded rows for them.

The data is synthetic. A model is trained on first use, which needs the dependency group `tabular`,
and is kept in the zoo's folder. So is the library's own file, where its predictor is a peer.
"""

from pathlib import Path

import numpy as np
import onnx

from benchmarks import zoo

COLUMNS, CATEGORICAL = 40, 4

_OPSETS = {"": 18, "ai.onnx.ml": 3}
_FIVE_CLASSES = (-2, -0.6, 0.6, 2)


def table(rows: int, seed: int, missing: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose first columns are categories, and a noisy target that depends on many columns."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    x = rng.standard_normal((rows, COLUMNS), np.float32)
    x[:, :CATEGORICAL] = rng.integers(0, 12, (rows, CATEGORICAL))
    hidden = np.tanh(x[:, CATEGORICAL:] @ fixed.normal(0, 0.3, (COLUMNS - CATEGORICAL, 8)))
    y = hidden.sum(1) + x[:, 5] * x[:, 6] + np.sin(x[:, :CATEGORICAL]).sum(1)
    y += rng.normal(0, 0.5, rows)
    x[rng.random(x.shape) < missing] = np.nan
    return x, y


def _input_types() -> list[tuple[str, object]]:
    from onnxmltools.convert.common.data_types import FloatTensorType

    return [("X", FloatTensorType([None, COLUMNS]))]


def _lightgbm() -> onnx.ModelProto:
    """500 trees of 63 leaves, grown leaf by leaf and so uneven."""
    import lightgbm
    import onnxmltools

    model = lightgbm.LGBMRegressor(n_estimators=500, num_leaves=63, verbose=-1)
    model.fit(*table(20_000, 1)).booster_.save_model(zoo.folder() / "lightgbm.txt")
    return onnxmltools.convert_lightgbm(model, initial_types=_input_types())


def _categories() -> onnx.ModelProto:
    """LightGBM with sets of categories: 100 trees of 31 leaves for each of five classes."""
    import lightgbm
    import onnxmltools

    x, y = table(10_000, 1)
    model = lightgbm.LGBMClassifier(verbose=-1)
    model.fit(x, np.digitize(y, _FIVE_CLASSES), categorical_feature=list(range(CATEGORICAL)))
    return onnxmltools.convert_lightgbm(model, initial_types=_input_types(), zipmap=False)


def _xgboost() -> onnx.ModelProto:
    """300 trees of depth 6, for two classes, with missing values."""
    import onnxmltools
    import xgboost

    x, y = table(20_000, 1, missing=0.05)
    model = xgboost.XGBClassifier(n_estimators=300, max_depth=6, learning_rate=0.1).fit(x, y > 0)
    model.save_model(zoo.folder() / "xgboost.json")
    return onnxmltools.convert_xgboost(model, initial_types=_input_types())


def _catboost() -> onnx.ModelProto:
    """500 symmetric trees of depth 6."""
    import catboost

    model = catboost.CatBoostRegressor(500, depth=6, verbose=False, allow_writing_files=False)
    model.fit(*table(10_000, 1)).save_model(own := str(zoo.folder() / "catboost.onnx"), "onnx")
    return onnx.load(own)


def _forest() -> onnx.ModelProto:
    """100 trees grown to the end, for five classes: half a million nodes."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    x, y = table(8_000, 1)
    model = RandomForestClassifier(100, random_state=0).fit(x, np.digitize(y, _FIVE_CLASSES))
    return to_onnx(model, x[:1], target_opset=_OPSETS, options={"zipmap": False})


def _pipeline() -> onnx.ModelProto:
    """Imputing, scaling and one-hot columns before a logistic regression."""
    from skl2onnx import to_onnx
    from sklearn import compose, impute, linear_model, pipeline, preprocessing

    x, y = table(8_000, 1)
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), list(range(CATEGORICAL))),
        (numbers, list(range(CATEGORICAL, COLUMNS))),
    )
    model = pipeline.make_pipeline(columns, linear_model.LogisticRegression()).fit(x, y > 0)
    return to_onnx(model, x[:1], target_opset=_OPSETS, options={"zipmap": False})


MODELS = {
    "lightgbm": _lightgbm,
    "xgboost": _xgboost,
    "forest": _forest,
    "pipeline": _pipeline,
    "catboost": _catboost,
    "categories": _categories,
}


def path(name: str) -> Path:
    target = zoo.folder() / f"tabular_{name}.onnx"
    if not target.exists():
        unfinished = target.with_suffix(".partial")
        unfinished.write_bytes(MODELS[name]().SerializeToString())
        unfinished.replace(target)
    return target


def rows(name: str, count: int) -> np.ndarray:
    """Rows that the model was not trained on."""
    return table(count, 2, missing=0.05 if name == "xgboost" else 0)[0]
