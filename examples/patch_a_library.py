"""Magika always asks ONNX Runtime for the CPU provider. Under the patch, it runs on TVM.

uv run --group examples examples/patch_a_library.py
"""

from magika import Magika

import tvm_ep

with tvm_ep.patch_onnxruntime():
    magika = Magika()  # its session stays on TVM after the block

print("This file is", magika.identify_path(__file__).output.label)
print(magika._onnx_session.report())  # only to show it: a patched session has report()
