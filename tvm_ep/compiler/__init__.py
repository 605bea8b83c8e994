"""From an ONNX graph to a `Program`. Knows nothing of ORT.

`analysis.analyse` says which nodes can be compiled, and `pipeline.compile_program` compiles
partitions. Both take a plain ONNX model. An initializer with data is compiled in; one with only
a name, a type and dimensions is a weight, which the code does not depend on.
"""
