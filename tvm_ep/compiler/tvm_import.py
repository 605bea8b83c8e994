"""The first import of TVM, which takes seconds and so waits until code has to be made."""

import functools
import os

from tvm_ep.runtime.host import interruptions
from tvm_ep.runtime.host.lock import forks_held_off
from tvm_ep.runtime.storage.digest import require_tvm


@functools.cache
@forks_held_off()
def import_tvm() -> None:
    require_tvm("compiling")
    # It fails if it cannot name a cache folder of its own, though nothing that we call uses one.
    is_homeless = os.path.expanduser("~") == "~" and "XDG_CACHE_HOME" not in os.environ
    if is_homeless:
        os.environ["XDG_CACHE_HOME"] = os.devnull
    try:
        with interruptions.postponed():
            import tvm.target.codegen  # noqa: F401
    finally:
        if is_homeless:
            del os.environ["XDG_CACHE_HOME"]
