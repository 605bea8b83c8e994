"""What the C library says of this machine."""

import os
import re
from pathlib import Path

import pytest

from tvm_ep.runtime.host import c_library, cpu

pytestmark = pytest.mark.linux


@pytest.mark.skipif(cpu.host().architecture != "x86_64", reason="an emulator shows its host's file")
def test_cpuid_and_linux_agree_about_this_cpu():
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    assert cpu.host().model == "-".join(fields[key] for key in ("vendor_id", "cpu family", "model"))
    flags = {flag.replace("_", "") for flag in fields["flags"].split()}
    assert flags & cpu.known_features("x86_64") <= cpu.host().features
    assert {name for name in cpu.host().features if name.startswith("avx512")} <= flags
    assert "neon" in cpu.known_features("aarch64") and "neon" not in cpu.host().features


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cgroup": "0::/\n", "cpu.max": "max 100000\n"}, None),
        ({"cgroup": "0::/\n", "cpu.max": "50000 100000\n"}, 1),
        ({"cgroup": "0::/a/b\n", "a/cpu.max": "100000 100000\n", "a/b/cpu.max": "max 1\n"}, 1),
        ({"cgroup": "0::/\n", "cpu.max": "150000 100000\n"}, 2),
        ({"cgroup": "3:cpu,cpuacct:/docker/x\n", "cpu/cpu.cfs_quota_us": "100000\n"}, 1),
        ({"cgroup": "3:cpu,cpuacct:/\n", "cpu/cpu.cfs_quota_us": "-1\n"}, None),
        ({"cgroup": "3:cpuset:/\nnonsense\n", "cpu/cpu.cfs_quota_us": "100000\n"}, None),
    ],
)
def test_a_containers_cpu_quota_limits_the_cores_in_use(tmp_path, files, cores):
    for name, text in {"cpu/cpu.cfs_period_us": "100000\n", **files}.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    every = len(os.sched_getaffinity(0))
    assert c_library.usable_cores(bytes(tmp_path)) == min(cores or every, every)
