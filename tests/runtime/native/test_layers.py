"""The layers of the C library, and that only the two folders named host know the system."""

import graphlib
import re
import subprocess

import pytest

from tests.runtime.standalone import NATIVE

LAYERS = ["host", "loader", "plugin"]
PACKAGE = NATIVE.parents[1]
STANDARD_HEADERS = "ctype inttypes limits math stdarg stdatomic stdio stdlib string"


@pytest.mark.linux
def test_calls_between_c_files_point_down_and_never_go_in_a_circle(tmp_path):
    sources = [path for path in NATIVE.glob("*/*.c") if not path.name.startswith("windows")]
    command = ["cc", "-c", "-I", NATIVE, '-DTVM_EP_VERSION=""', *sources]
    subprocess.run(command, cwd=tmp_path, check=True)

    def symbols(source, *flags):
        command = ["nm", "--extern-only", *flags, tmp_path / f"{source.stem}.o"]
        return {line.split()[-1] for line in subprocess.check_output(command).splitlines()}

    homes = {name: source for source in sources for name in symbols(source, "--defined-only")}
    calls = {each: {homes[n] for n in symbols(each, "-u") if n in homes} for each in sources}
    assert len(list(graphlib.TopologicalSorter(calls).static_order())) == len(sources) > 20
    for caller, callees in calls.items():
        for callee in callees:
            assert LAYERS.index(callee.parent.name) <= LAYERS.index(caller.parent.name), caller


def outside_host(pattern):
    paths = (path for path in PACKAGE.rglob(pattern) if path.parent.name != "host")
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def test_c_files_outside_host_include_only_standard_headers():
    for name, text in outside_host("*.[ch]").items():
        assert set(re.findall(r"#include <(.*)\.h>", text)) <= set(STANDARD_HEADERS.split()), name
        assert not re.search(r"_WIN32|__linux__|_GNU_SOURCE|__attribute__|__builtin", text), name


def test_python_files_outside_host_do_not_ask_which_system_this_is():
    """The import contracts check the modules that they import."""
    marks = (
        r"sys\.platform|os\.(name|uname|fork|get\w*id|sched_|sysconf|O_)|/proc/|/sys/|CDLL\(None"
    )
    for path in PACKAGE.rglob("*.py"):
        assert path.parent.name == "host" or not re.search(marks, path.read_text("utf-8")), path
