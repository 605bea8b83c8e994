"""Starting a child process that has a connection to its parent."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

if sys.platform == "win32":
    from multiprocessing.connection import Pipe
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection, Pipe

Child = tuple[subprocess.Popen[bytes], Connection]


def start_connected(command: Sequence[str]) -> Child:
    """Starts the command with one more argument, a number to give to `connect_to_parent`."""
    ours, theirs = Pipe()
    with theirs:
        number = theirs.fileno()
        handing_on: dict[str, Any] = {"pass_fds": [number]}
        if sys.platform == "win32":
            os.set_handle_inheritable(number, True)
            start = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [number]})
            handing_on = {"startupinfo": start}
        command = [*command, str(number)]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, **handing_on), ours


def connect_to_parent(number: int) -> Connection:
    """The child's end of the connection. From now on, Ctrl-C is for the parent to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A process that inherited it and outlived us would hide our death.
    if sys.platform == "win32":
        os.set_handle_inheritable(number, False)
    else:
        os.set_inheritable(number, False)
    return Connection(number)


def fate(returncode: int) -> str:
    """How a process ended, as the end of a sentence."""
    if returncode < 0:
        return f"was killed by {signal.Signals(-returncode).name}"
    return f"exited with status {returncode}"
