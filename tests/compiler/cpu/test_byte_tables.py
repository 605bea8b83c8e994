import numpy as np
import pytest

from tests.compiler.fuzz.trial import AVX2, SSE2
from tests.support import cpu_session, parse, random, tvm_session


@pytest.mark.parametrize(("dtype", "width"), [("uint8", 37), ("int8", "n")])
def test_a_quantised_silu_is_looked_up_and_keeps_its_answers(dtype, width):
    model = parse(
        f"""g ({dtype}[256, {width}] x) => (y) {{
            real = DequantizeLinear(x, scale, zero)  exact = Sigmoid(real)
            levels = QuantizeLinear(exact, fine, lowest)
            gate = DequantizeLinear(levels, fine, lowest)
            product = Mul(real, gate)  y = QuantizeLinear(product, scale, zero) }}""",
        scale=np.float32(0.05),
        fine=np.float32(1 / 256),
        zero=np.array(100, dtype),
        lowest=np.array(np.iinfo(dtype).min, dtype),
    )
    feeds = {"x": (np.arange(256)[:, None] + random(37, dtype="int64")).astype(dtype)}
    computing, looking_up = (tvm_session(model, target=target) for target in (SSE2, AVX2))
    (y,) = looking_up.run(None, feeds)
    np.testing.assert_array_equal(y, computing.run(None, feeds)[0])
    assert abs(y.astype(int) - cpu_session(model).run(None, feeds)[0]).max() <= 1
    assert len(looking_up.report().calls) == len(computing.report().calls) + 1
