"""The operators of ai.onnx.ml. The provider has made inputs of the attributes that they learnt."""

from tvm_ep.compiler.frontend.ops.ml import linear_models, preprocessing, support_vectors, trees

__all__ = ["linear_models", "preprocessing", "support_vectors", "trees"]
