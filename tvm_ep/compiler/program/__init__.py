"""Kernels become a `Program`: the plan, the graph executor and the VM."""
