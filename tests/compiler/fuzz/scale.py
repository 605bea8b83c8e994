"""How long the property tests run. TVM_EP_FUZZ_SCALE=100 tries 100 times as many examples."""

import os

import hypothesis

_SCALE = int(os.environ.get("TVM_EP_FUZZ_SCALE", "1"))

_NO_SHRINKING = (hypothesis.Phase.explicit, hypothesis.Phase.generate)


def examples(count):
    return hypothesis.settings(max_examples=count * _SCALE)


def compiles(count):
    """For a test that is given a seed, which cannot be shrunk."""
    return hypothesis.settings(max_examples=count * _SCALE, phases=_NO_SHRINKING)
