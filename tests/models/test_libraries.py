"""Libraries that were not written for tvm_ep, on their own models.

Install them with `uv sync --group libraries`. One that is missing is skipped.
"""

import numpy as np
import onnxruntime
import pytest

import tvm_ep

pytestmark = pytest.mark.models

HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM"}
CODE = b"import sys\n\n\ndef main(argv):\n    for name in argv:\n        print(name.upper())\n" * 9
PAGE = b"<!DOCTYPE html>\n<html><head><title>A</title></head><body><p>Hi</p></body></html>\n" * 3


def assert_heavy_nodes_on_tvm(session):
    heavy = [node for node in session.report().nodes if node.op_type in HEAVY]
    assert heavy and all(node.provider == "tvm" for node in heavy), str(session.report())


def test_rapidocr_reads_the_same_text():
    rapidocr, cv2 = pytest.importorskip("rapidocr"), pytest.importorskip("cv2")
    image = np.full((240, 640, 3), 255, np.uint8)
    for line, text in enumerate(["Invoice 2048", "Total due: 317.50", "Thank you"], start=1):
        cv2.putText(image, text, (20, 65 * line), cv2.FONT_HERSHEY_SIMPLEX, 1.4, (0, 0, 0), 3)

    want = rapidocr.RapidOCR()(image)
    with tvm_ep.patch_onnxruntime():
        engine = rapidocr.RapidOCR()
        got = engine(image)
    assert got.txts == want.txts and len(got.txts) == 3
    np.testing.assert_allclose(got.boxes, want.boxes, atol=1)
    np.testing.assert_allclose(got.scores, want.scores, atol=1e-3)
    for stage in (engine.text_det, engine.text_cls, engine.text_rec):
        assert_heavy_nodes_on_tvm(stage.session.session)


def test_magika_finds_the_same_types():
    magika = pytest.importorskip("magika")
    plain = magika.Magika()
    with tvm_ep.patch_onnxruntime():
        patched = magika.Magika()
    for content, label in ((CODE, "python"), (PAGE, "html")):
        got, want = patched.identify_bytes(content), plain.identify_bytes(content)
        assert got.output.label == want.output.label == label
        assert got.score == pytest.approx(want.score, abs=1e-4)
    assert_heavy_nodes_on_tvm(patched._onnx_session)


@pytest.mark.parametrize("rate", [16000, 8000])
def test_silero_vad_hears_the_same(rate):
    silero_vad, torch = pytest.importorskip("silero_vad"), pytest.importorskip("torch")
    seconds = np.arange(4 * rate) / rate
    phase = 2 * np.pi * np.cumsum(140 + 30 * np.sin(5 * seconds)) / rate
    voice = sum(np.sin(k * phase) / (1 + (k - 4) ** 2) for k in range(1, 20))
    audio = torch.tensor(0.2 * voice * (np.sin(9 * seconds) > 0), dtype=torch.float32)

    want = silero_vad.load_silero_vad(onnx=True).audio_forward(audio, rate)
    with tvm_ep.patch_onnxruntime():
        model = silero_vad.load_silero_vad(onnx=True)
    np.testing.assert_allclose(model.audio_forward(audio, rate), want, atol=1e-4)
    assert want.max() - want.min() > 0.1
    assert_heavy_nodes_on_tvm(model.session)


def test_fastembed_takes_the_provider_by_name():
    fastembed = pytest.importorskip("fastembed")
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    fastembed.TextEmbedding.add_custom_model(
        name, PoolingType.MEAN, True, ModelSource(hf=name), 384
    )
    texts = ["A short one.", "A rather longer sentence, so that the batch has to be padded."]
    want = list(fastembed.TextEmbedding(name).embed(texts))

    tvm_ep.register()
    with pytest.MonkeyPatch.context() as patch:  # ORT's own session has no report
        patch.setattr(onnxruntime, "SessionOptions", RecordingOptions)
        embedder = fastembed.TextEmbedding(name, providers=["tvm"])
    np.testing.assert_allclose(list(embedder.embed(texts)), want, atol=1e-5)
    parts = embedder.model.model.get_provider_graph_assignment_info()
    assert {part.ep_name for part in parts} == {"tvm"}


class RecordingOptions(onnxruntime.SessionOptions):
    def __init__(self):
        super().__init__()
        self.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
