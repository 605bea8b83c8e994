"""What the provider learns from a session's options."""

import ctypes
import os
from ctypes import byref, c_char_p, c_size_t

from tvm_ep.provider import ort_api as api
from tvm_ep.provider import shim
from tvm_ep.provider.names import as_bytes
from tvm_ep.provider.ort_api import Handle


class SessionConfig:
    """A session's config entries and overrides. It outlives the options that it was read from."""

    def __init__(self, session_options: Handle, native_provider: Handle) -> None:
        self._entries = _read_entries(session_options)
        self._native_provider = native_provider
        self._overridden: dict[str, bool] = {}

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

        ORT shows us the model's own values until the first run. The shim can tell, but only once.
        """
        if name not in self._overridden:
            self._overridden[name] = shim.is_overridden(self._native_provider, as_bytes(name))
        return self._overridden[name]


def _read_entries(session_options: Handle) -> dict[str, str]:
    pairs = api.get("GetSessionOptionsConfigEntries", session_options)
    keys, values, count = ctypes.POINTER(c_char_p)(), ctypes.POINTER(c_char_p)(), c_size_t()
    api.function("GetKeyValuePairs", 4, None)(pairs, byref(keys), byref(values), byref(count))
    entries = {os.fsdecode(keys[index]): os.fsdecode(values[index]) for index in range(count.value)}
    api.release("KeyValuePairs", pairs)
    return entries
