"""From a scikit-learn pipeline to its predictions, with every node on TVM.

uv run --group tabular examples/scikit_learn.py
"""

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tvm_ep

wine = load_wine()  # it comes with scikit-learn
rows, names = wine.data.astype(np.float32), wine.target_names[wine.target]
rows[::7, 3] = np.nan
known, new, known_names, new_names = train_test_split(rows, names, random_state=0)

pipeline = make_pipeline(SimpleImputer(), StandardScaler(), RandomForestClassifier(random_state=0))
pipeline.fit(known, known_names)

# Without zipmap=False, ORT would turn each row's probabilities into a dictionary.
model = to_onnx(pipeline, known[:1], options={"zipmap": False}, target_opset=18)
session = tvm_ep.InferenceSession(model.SerializeToString(), provider="tvm")
labels, probabilities = session.run(None, {"X": new})

print(f"the first wine is {labels[0]}, with probability {probabilities[0].max():.2f}")
print(f"{np.sum(labels == new_names)} of {len(new)} are right")
print(f"{np.sum(labels == pipeline.predict(new))} of {len(new)} are as scikit-learn has them")
print(session.report())
