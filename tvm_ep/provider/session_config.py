"""What the provider learns from a session's options."""

import ctypes
import os
import weakref
from ctypes import byref, c_char_p, c_size_t

from tvm_ep.provider import ort_api as api
from tvm_ep.provider.names import as_bytes
from tvm_ep.provider.ort_api import Handle

_UINT8 = 2  # in ONNX's numbering


class SessionConfig:
    """Outlives the options that it was read from."""

    def __init__(self, session_options: Handle) -> None:
        self._entries = _read_entries(session_options)
        self._overridden: dict[str, bool] = {}
        self._clone = api.get("CloneSessionOptions", session_options)
        self._byte = ctypes.c_uint8()
        memory = api.get("CreateCpuMemoryInfo", 0, 0)
        scalar = byref(self._byte), 1, None, 0, _UINT8
        self._probe = api.get("CreateTensorWithDataAsOrtValue", memory, *scalar)
        api.release("MemoryInfo", memory)
        weakref.finalize(self, api.release, "SessionOptions", self._clone).atexit = False
        weakref.finalize(self, api.release, "Value", self._probe).atexit = False

    def text(self, key: str) -> str:
        return self._entries.get(key, "")

    def flag(self, key: str) -> bool:
        return self.text(key) == "1"

    def provider_options(self, provider: str) -> dict[str, str]:
        prefix = f"ep.{provider.lower()}."
        entries = self._entries.items()
        return {key.removeprefix(prefix): value for key, value in entries if key.startswith(prefix)}

    def is_overridden(self, name: str) -> bool:
        """Whether the name was given to `add_initializer`.

        ORT has no getter for those, and shows us the model's own values until the first run. But
        a clone of the options refuses to be given the same name again.
        """
        if name not in self._overridden:
            try:
                api.call("AddInitializer", self._clone, as_bytes(name), self._probe)
                self._overridden[name] = False
            except api.OrtError:
                self._overridden[name] = True
        return self._overridden[name]


def _read_entries(session_options: Handle) -> dict[str, str]:
    pairs = api.get("GetSessionOptionsConfigEntries", session_options)
    keys, values, count = ctypes.POINTER(c_char_p)(), ctypes.POINTER(c_char_p)(), c_size_t()
    api.function("GetKeyValuePairs", 4, None)(pairs, byref(keys), byref(values), byref(count))
    entries = {os.fsdecode(keys[index]): os.fsdecode(values[index]) for index in range(count.value)}
    api.release("KeyValuePairs", pairs)
    return entries
