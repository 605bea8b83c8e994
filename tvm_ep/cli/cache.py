"""`tvm-ep cache`."""

from pathlib import Path
from typing import Annotated

import typer

from tvm_ep.cli import terminal
from tvm_ep.runtime.storage import cache

app = typer.Typer(
    help="Show or empty the cache of compiled models.", no_args_is_help=True, rich_markup_mode=None
)

_Folder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="By default $TVM_EP_CACHE_DIR, else the user's cache folder."),
]


@app.command()
def info(cache_dir: _Folder = None) -> None:
    """Show where the cache is, and how much it holds."""
    found = cache.info(cache_dir)
    size, limit = terminal.megabytes(found.bytes), terminal.megabytes(found.limit_bytes)
    print(f"{found.folder}: {found.entries} entries, {size} of at most {limit}")


@app.command()
def clear(cache_dir: _Folder = None) -> None:
    """Remove every entry. Running sessions are not disturbed."""
    found = cache.clear(cache_dir)
    print(f"{found.folder}: removed {found.entries} entries, {terminal.megabytes(found.bytes)}")
