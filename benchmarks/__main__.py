import typer

from benchmarks import (
    agreement,
    cases,
    conformance,
    cost_fit,
    generation,
    many_cores,
    profile,
    report,
    scaling,
    startup,
    sweep,
    table,
    training,
    tuning,
)
from benchmarks.families import speed
from benchmarks.tabular import speed as tabular_speed

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("table")(table.main)
app.command("report")(report.main)
app.command()(agreement.agreement)
app.command()(agreement.twins)
app.command("sweep")(sweep.main)
app.command("fit-costs")(cost_fit.main)
app.command("generation")(generation.main)
app.command("families")(speed.main)
app.command("tabular")(tabular_speed.main)
app.command("training")(training.main)
app.command("profile")(profile.main)
app.command("conformance")(conformance.main)
app.command("cases")(cases.main)
app.command("scaling")(many_cores.main)
app.command()(scaling.zero_copy)
app.command()(scaling.new_shapes)
app.command()(scaling.shape_memory)
app.command()(scaling.depth)
app.command()(scaling.long_sequence)
app.command()(startup.warm_start)
app.command()(startup.context_group)
app.command()(tuning.tune_zoo)
app.command()(tuning.poor_knobs)

if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
