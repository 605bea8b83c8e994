"""The command-line arguments that several benchmarks take."""

from typing import Annotated

import typer

from benchmarks import zoo

ProviderOptions = Annotated[
    list[str] | None,
    typer.Option("--option", "-O", metavar="KEY=VALUE", help="A provider option. Repeatable."),
]
Models = Annotated[
    list[str] | None, typer.Argument(help="Models of the zoo, or groups of them; by default, all.")
]
Threads = Annotated[int, typer.Option("--threads", "-t", min=1)]
Jobs = Annotated[int, typer.Option("--jobs", "-j", min=1, help="Processes to run cases in.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Whole messages, and every name.")]


def provider_options(pairs: list[str] | None) -> dict[str, str]:
    return {key: value for key, _, value in (pair.partition("=") for pair in pairs or [])}


def models(names: list[str] | None) -> list[str]:
    known = {name: [name] for name in zoo.MODELS} | zoo.GROUPS | {"large": zoo.LARGE}
    if unknown := set(names or []) - set(known):
        raise typer.BadParameter(f"no model {unknown.pop()!r}; there are {', '.join(known)}")
    return list(dict.fromkeys(model for name in names or zoo.MODELS for model in known[name]))
