"""ONNX's nodes become steps: the operators, the claims' analysis, and shape inference."""
