"""Our copy of ORT's ABI, held against ORT's own header."""

import os
import re
import subprocess

import pytest

from tests.runtime.standalone import NATIVE

pytestmark = pytest.mark.shipping

FIELDS = {
    "OrtNodeComputeInfo": "create_state=CreateState compute=Compute release_state=ReleaseState",
    "OrtEp": """get_name=GetName get_capability=GetCapability compile=Compile
        release_nodes=ReleaseNodeComputeInfos on_run_start=OnRunStart on_run_end=OnRunEnd
        get_compatibility=GetCompiledModelCompatibilityInfo""",
    "OrtEpFactory": """get_name=GetName get_vendor=GetVendor get_devices=GetSupportedDevices
        create_ep=CreateEp release_ep=ReleaseEp get_vendor_id=GetVendorId get_version=GetVersion
        validate_compatibility=ValidateCompiledModelCompatibilityInfo
        create_data_transfer=CreateDataTransfer is_stream_aware=IsStreamAware""",
}
CONSTANTS = {
    "ORT_FAIL": "ORT_FAIL",
    "ORT_INVALID_ARGUMENT": "ORT_INVALID_ARGUMENT",
    "ORT_INVALID_GRAPH": "ORT_INVALID_GRAPH",
    "ORT_HARDWARE_CPU": "OrtHardwareDeviceType_CPU",
    "ORT_WARNING": "ORT_LOGGING_LEVEL_WARNING",
    "ORT_DEVICE_ALLOCATOR": "OrtDeviceAllocator",
    "ORT_ARENA_ALLOCATOR": "OrtArenaAllocator",
    "ORT_INT": "ORT_OP_ATTR_INT",
    "ORT_STRING": "ORT_OP_ATTR_STRING",
}


def evaluate(folder, header, expressions):
    """The value of each expression in C, with that header."""
    lines = "".join(f'printf("%ld\\n", (long)({each}));\n' for each in expressions)
    source = f"#include <stddef.h>\n#include <stdio.h>\n#include <{header}>\nint main() {{{lines}}}"
    includes = "-I", NATIVE, "-I", os.environ["ORT_INCLUDE_DIR"]
    command = ["cc", *includes, "-xc", "-", "-o", folder / "evaluate"]
    subprocess.run(command, input=source, text=True, check=True)
    return subprocess.check_output(folder / "evaluate", text=True).split()


@pytest.mark.skipif("ORT_INCLUDE_DIR" not in os.environ, reason="set ORT_INCLUDE_DIR")
def test_every_slot_field_and_constant_is_where_orts_header_has_it(tmp_path):
    table = (NATIVE / "plugin" / "ort_functions.h").read_text()
    rows = re.findall(r"^ORT_FUNCTION\((\w+), (\w+), \d+\)$", table, re.MULTILINE)
    pairs = CONSTANTS | {
        f"SLOT_{name}": f"offsetof({api}, {name}) / sizeof(void *)" for api, name in rows
    }
    for struct, fields in FIELDS.items():
        for ours, theirs in (field.split("=") for field in fields.split()):
            pairs[f"offsetof({struct}, {ours})"] = f"offsetof({struct}, {theirs})"
    ours = evaluate(tmp_path, "plugin/ort.h", pairs)
    theirs = evaluate(tmp_path, "onnxruntime_c_api.h", pairs.values())
    assert len(rows) == table.count("\nORT_FUNCTION") > 70
    assert dict(zip(pairs, ours, strict=True)) == dict(zip(pairs, theirs, strict=True))
