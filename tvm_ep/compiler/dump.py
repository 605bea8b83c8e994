"""With TVM_EP_DUMP_DIR set, writes the graph after each pass, and each function's TIR."""

import os
from pathlib import Path


def dump(name: str, content: object) -> None:
    if folder := os.environ.get("TVM_EP_DUMP_DIR"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"{content}\n", "utf-8", "backslashreplace")
