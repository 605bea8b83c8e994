"""Small convolutions would nearly all run in planes, so a test says which kernels it means."""

import contextlib

import pytest

from tvm_ep.compiler.cpu.convolution import costs as convolution_costs

ORDERS = ("last", "in planes")


@contextlib.contextmanager
def channels(order):
    cost = {"last": 1e30, "in planes": -1e30}[order]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution_costs, "in_planes", lambda *_: cost)
        yield
