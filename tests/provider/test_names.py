"""ORT takes any bytes for a name, so we do too."""

import hypothesis
import hypothesis.strategies as st
import numpy as np

from tests.support import check, parse, random
from tvm_ep.provider.names import as_bytes, as_text

PIECES = st.sampled_from([b"\xe9", b"e9", "\ufffd".encode(), "é".encode(), b"\xef\xbf", b"a"])


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.lists(PIECES).map(b"".join))
def test_a_name_becomes_valid_text_from_which_it_can_be_had_back(name):
    assert as_bytes(as_text(name).encode().decode()) == name


def test_names_of_tensors_weights_nodes_and_sizes_need_not_be_utf8():
    text = """g (float[nQQ, 8] x, bool c) => (float[?, 8] y) {
        aQQ = MatMul(x, wQQ)  aZZ = Exp(x)  dQQ = ai.onnx.ml.Normalizer<__unknown=1>(aZZ)
        y = If(c) <then_branch = t () => (float[?, 8] bQQ) { bQQ = Add(aQQ, dQQ) },
                   else_branch = e () => (float[?, 8] bZZ) { bZZ = Mul(aQQ, aZZ) }>
    }"""
    model = parse(text, wQQ=random(8, 8))
    model.graph.node[0].name = "nodeQQ"
    source = model.SerializeToString().replace(b"QQ", b"\xe9\xe9").replace(b"ZZ", b"\xe8\xe8")
    runs = [{"x": random(3, 8), "c": np.array(side)} for side in (True, False)]
    assert "node\ufffde9" in str(check(source, *runs, on_cpu=["Normalizer"]).report().to_dict())
