"""Benchmarks and conformance runs. `python -m benchmarks --help` lists them."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
