"""AArch64 code, run under qemu-user and compared with ORT's answers on this machine."""

import shutil
from collections import OrderedDict

import numpy as np
import pytest

from tests import ensembles
from tests.compiler.blocked_weights import n_bits
from tests.compiler.every_kernel import every_kernel
from tests.compiler.quantised_network import residual_block
from tests.runtime.standalone import build_host, check_stored
from tests.support import Weight, node_model, parse, random, with_unsigned_weights

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user"),
]

# With no dot product, with sdot, and with usdot and smmla. The emulated CPU has no more than that.
CPUS = {"cortex-a53": "cortex-a53", "neoverse-n1": "neoverse-n1", "neoverse-v1": "max"}


@pytest.fixture(scope="module")
def check_on(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    host = build_host(folder, "aarch64-linux-gnu-gcc", "-static")

    def check(target, *arguments, **options):
        command = ["qemu-aarch64", "-cpu", CPUS[target], host]
        check_stored(*arguments, command=command, folder=folder, target=target, **options)

    return check


def test_every_family_of_kernels(check_on):
    check_on("neoverse-n1", *every_kernel())


def test_the_kernels_of_chat_models_and_of_plain_images(check_on):
    model = parse(
        """g (float[1, 4, n, 16] q, float[1, 2, m, 16] k, float[1, 3, 20, 20] image, float[9, 70] x)
              => (float[] mixed, float[] wide, float[] sums) {
            mixed = Attention<is_causal=1>(q, k, k)
            wide = ConvTranspose<strides=[2, 2]>(image, w)
            sums = CumSum(x, zero) }""",
        opset=23,
        w=random(3, 1, 4, 4),
        zero=np.array(0),
    )
    rest = {"k": random(1, 2, 30, 16), "image": random(1, 3, 20, 20), "x": random(9, 70)}
    check_on("neoverse-n1", model, *({"q": random(1, 4, n, 16), **rest} for n in (1, 30)))


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_products_of_bytes_are_exact(check_on, target, dtype):
    limits = np.iinfo(dtype)
    a = random(11, 67, dtype=dtype, low=limits.min, high=limits.max + 1)
    b = random(67, 21, dtype="int8", low=-128, high=128)
    model, feeds = node_model("MatMulInteger", a, Weight(b), Weight(a[0, 0]), Weight(np.int8(0)))
    like = with_unsigned_weights(model) if dtype == "uint8" else model
    check_on(target, model, feeds, like=like, exact=True)


def test_trees_by_each_of_their_ways(check_on):
    rng = np.random.default_rng(0)
    for leaves, count in ((30, 130), (300, 3)):
        trees = [ensembles.grow(rng, leaves, lambda: {0: rng.random()}) for _ in range(count)]
        feeds = [{"x0": ensembles.values(rng, (rows, ensembles.COLUMNS))} for rows in (1, 150)]
        attributes = ensembles.by_ids(trees) | {"n_targets": 1}
        model = ensembles.ml_model("TreeEnsembleRegressor", feeds[0]["x0"], **attributes)
        check_on("neoverse-n1", model, *feeds, exact=True)


def test_a_network_in_bytes(check_on):
    """The reference runs each node in float32, so a level may be one or two away."""
    feeds = {"image_y": random(1, 3, 16, 16)}
    check_on("neoverse-n1", residual_block(np.uint8(121)), feeds, tolerance=2e-2)


@pytest.mark.parametrize(
    ("target", "bits", "level"),
    [("neoverse-n1", 4, 4), ("neoverse-v1", 8, 4), ("cortex-a53", 4, 0)],
)
def test_blocked_weights(check_on, target, bits, level):
    model, _ = n_bits(96, 20, bits, 32, "codes", level)
    check_on(target, model, {"x0": random(1, 96)}, {"x0": random(13, 96)})


def bytes_by_many_rows():
    b = random(76, 21, dtype="int8", low=-128, high=128)
    model = parse("g (int8[n, 76] x0) => (y) { y = MatMulInteger(x0, b) }", b=b)
    return model, lambda rows: random(rows, 76, dtype="int8", low=-128, high=128)


def four_bits_by_many_rows(zeros):
    return n_bits(96, 20, 4, 32, zeros, 4)[0], lambda rows: random(rows, 96)


@pytest.mark.parametrize("zeros", [None, "none", "codes"])
def test_the_matrix_instruction_multiplies_any_number_of_rows(
    check_on, zeros, tmp_path, monkeypatch, empty_cache_dir
):
    monkeypatch.setenv("TVM_EP_DUMP_DIR", str(tmp_path / "dump"))
    monkeypatch.setattr("tvm_ep.compiler.program.objects._remembered", OrderedDict())
    model, draw = four_bits_by_many_rows(zeros) if zeros else bytes_by_many_rows()
    check_on("neoverse-v1", model, *({"x0": draw(rows)} for rows in (1, 2, 7, 45)), exact=not zeros)
    assert any("smmla" in path.read_text() for path in tmp_path.glob("dump/*.tir"))
