import numpy as np
import pytest
from onnx import numpy_helper

from tests.ensembles import ml_model, values
from tests.support import Weight, check, next_generator, random, tvm_session


def check_ml(op_type, *arguments, exact=True, **node):
    arrays = {f"x{i}": x for i, x in enumerate(arguments) if isinstance(x, np.ndarray)}
    return check(ml_model(op_type, *arguments, **node), arrays, exact=exact)


def awkward(*shape, dtype="float32"):
    return values(next_generator(), shape, dtype)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 7), ("float64", 7), ("int64", 1)])
def test_scaler(dtype, count):
    check_ml("Scaler", awkward(9, 7, dtype=dtype), offset=random(count), scale=random(count))


def test_what_a_step_has_learnt_is_not_compiled_in():
    sessions = [check_ml("Scaler", random(9, 3), offset=random(3), scale=random(3)) for _ in "ab"]
    assert sessions[1].report().compiles == 0


@pytest.mark.parametrize(("replaced", "count"), [(np.nan, 7), (0.0, 1)])
def test_imputer(replaced, count):
    x = awkward(50, 7)
    check_ml("Imputer", x, imputed_value_floats=random(count), replaced_value_float=replaced)


def test_imputer_of_integers():
    x = random(50, 2, dtype="int64")
    check_ml("Imputer", x, imputed_value_int64s=[70, 80], replaced_value_int64=-1)


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm):
    x = awkward(60, 3)
    x[0] = 0
    check_ml("Normalizer", x, norm=norm, exact=False)


def test_binarizer_refuses_nan_as_ort_does():
    session = check_ml("Binarizer", np.nan_to_num(awkward(9, 7)), threshold=0.25)
    with pytest.raises(Exception, match="holds NaN"):
        session.run(None, {"x0": np.full((2, 7), np.nan, "float32")})


@pytest.mark.parametrize("indices", [[2, 3, 4], [6, 0, 0], np.array([[1, 5], [4, 4]]), Weight(3)])
@pytest.mark.parametrize("shape", [(7,), (5, 7)])
def test_array_feature_extractor(shape, indices):
    check_ml("ArrayFeatureExtractor", random(*shape), indices)


@pytest.mark.parametrize("index", [-1, 7])
def test_an_index_out_of_range_fails_the_run(index):
    feeds = {"x0": random(5, 7), "x1": np.array([0, index])}
    session = tvm_session(ml_model("ArrayFeatureExtractor", *feeds.values()))
    with pytest.raises(Exception, match=f"index {index} is"):
        session.run(None, feeds)


def test_feature_vectorizer_cuts_and_pads():
    inputs = (random(4, *shape, dtype="int64") for shape in ([3], [2, 2], [1]))
    check_ml("FeatureVectorizer", *inputs, inputdimensions=[3, 3, 4])


@pytest.mark.parametrize(("dtype", "known"), [("int64", [5, 0, -1, 30]), ("float32", [-1, 0, 1])])
def test_one_hot_encoder(dtype, known):
    check_ml("OneHotEncoder", awkward(40, 2, dtype=dtype), cats_int64s=known)


def test_an_unknown_category_fails_the_run_if_it_may_not_be_zeros():
    session = check_ml("OneHotEncoder", np.array([[5], [1]]), cats_int64s=[5, 1], zeros=0)
    with pytest.raises(Exception, match="4 is an unknown category"):
        session.run(None, {"x0": np.array([[5], [4]])})


@pytest.mark.parametrize("count", [3, 29])
def test_label_encoder(count):
    keys = next_generator().permutation(40)[:count].tolist()
    x = awkward(90, 2, dtype="int64")
    check_ml("LabelEncoder", x, keys_int64s=keys, values_floats=random(count), default_float=7.0)
    keys = [np.inf, *map(float, keys)]
    check_ml("LabelEncoder", awkward(90, 2), keys_floats=keys, values_int64s=range(count + 1))


def test_label_encoder_of_tensors():
    arrays = {"keys": [1.0, np.nan, 0.25], "values": [4, 5, 6], "default": [9]}
    tensors = {f"{k}_tensor": numpy_helper.from_array(np.array(v)) for k, v in arrays.items()}
    check_ml("LabelEncoder", awkward(90, 2, dtype="float64"), version=4, **tensors)
