"""Starting a child process that has a connection to its parent."""

import os
import signal
import subprocess
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe

Child = tuple[subprocess.Popen[bytes], Connection]


def start_connected(command: Sequence[str]) -> Child:
    """Starts the command with one more argument, a number to give to `connect_to_parent`."""
    ours, theirs = Pipe()
    with theirs:
        command = [*command, str(theirs.fileno())]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), ours


def connect_to_parent(number: int) -> Connection:
    """The child's end of the connection. From now on, Ctrl-C is for the parent to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.set_inheritable(number, False)  # or a process that outlives us would hide our death
    return Connection(number)


def fate(returncode: int) -> str:
    """How a process ended, as the end of a sentence."""
    if returncode < 0:
        return f"was killed by {signal.Signals(-returncode).name}"
    return f"exited with status {returncode}"
