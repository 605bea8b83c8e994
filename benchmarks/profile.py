"""`tvm-ep bench --profile`'s list of kernels, for the models of the zoo on their own inputs."""

from typing import Annotated

import typer

from benchmarks import arguments, zoo
from tvm_ep.cli.bench import measure_kernels, print_kernels


def main(
    models: arguments.Models = None,
    threads: arguments.Threads = 1,
    second: Annotated[bool, typer.Option("--second", help="Use the second shape.")] = False,
    option: arguments.ProviderOptions = None,
) -> None:
    """List each kernel's time and rate, beside this machine's peak."""
    options = arguments.provider_options(option)
    for name in arguments.models(models):
        print(f"\n{name}, threads={threads}")
        print_kernels(*measure_kernels(zoo.path(name), zoo.feeds(name, second), threads, options))
