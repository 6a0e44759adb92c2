"""docs/reference.md, from the forms and the commands themselves."""

from collections import defaultdict

import click

from prefect_finetune.cli import main
from prefect_finetune.cli.parameters import described, parameter_row
from prefect_finetune.deployments.catalog import deployments
from prefect_finetune.kinds import sweeps, training_forms
from prefect_finetune.spec import compute, exports, extras, forms, outcome, parameters, reading

_INTRODUCTION = """# Parameters and commands

This page is generated from the code. `prefect-finetune parameters NAME` lists one deployment's parameters.

In the last column, **train** is the `finetune` deployments but `auto`. `sweep/grid` also takes their parameters, except
`confirm` and those of promotion, and hands them to each trial. Where the default is empty,
the meaning says what applies."""
_SECTIONS = {
    "Data": [reading.DataSource, parameters.Sampling],
    "Model and recipe": [parameters.ModelChoice, parameters.Recipe],
    "Scoring and predicting": [
        parameters.Scoring,
        parameters.OwnMetrics,
        parameters.Predicting,
        outcome.Delivery,
    ],
    "Rewards, teachers and forgetting": [extras.ExtraInputs],
    "Machines and money": [compute.Compute, compute.Sharding, compute.Budget, compute.Checkpointing],
    "Outcome": [outcome.Outcome, outcome.Promotion, outcome.Tracking, parameters.Preset],
    "Labelling": [forms.LabelParameters, forms.ReviewParameters],
    "Exports": [exports.Exporting],
    "Sweeps": [sweeps.Sweep],
}
_SHORT = {
    "download/dataset": "dataset",
    "evaluate/model": "evaluate",
    "predict/batch": "predict",
    "review/rows": "review",
    "label/rows": "label",
    "export/model": "export",
    "sweep/grid": "sweep",
}


def _table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _parameters():
    """By name, each different row with the deployments that have it."""
    found = defaultdict(lambda: defaultdict(list))
    for deployment in deployments():
        short = _SHORT.get(deployment.full_name, deployment.name)
        for name, field in described(deployment).items():
            if short != "sweep" or name not in sweeps.SHARED:
                row = parameter_row(name, field)
                found[name][row["default"], row["meaning"]].append(short)
    training = ", ".join(each.name for each in deployments() if each.name in training_forms())
    for title, groups in _SECTIONS.items():
        rows = [
            [f"`{name}`", default, meaning, ", ".join(where).replace(training, "train")]
            for name in (name for group in groups for name in group.model_fields)
            for (default, meaning), where in found.pop(name, {}).items()
        ]
        yield f"### {title}\n\n{_table(['Parameter', 'Default', 'Meaning', 'In'], rows)}"
    assert not found, "these parameters are in no section"


def _command(path, command):
    context, shared = click.Context(command), ("as_json", "verbose", "parameters")
    usage = " ".join([path.removeprefix("prefect-finetune "), *command.collect_usage_pieces(context)[1:]])
    words = " ".join(command.help.partition("\b")[0].split())
    flags = [each.opts[0] for each in command.params if each.name in shared]
    own = [each for each in command.params if isinstance(each, click.Option) and each.name not in shared]
    options = [each.get_help_record(context) for each in own]
    listed = "\n".join(f"- `{flag}`: {' '.join(text.split())}" for flag, text in filter(None, options))
    listed = listed.replace("] [", "; ")  # or Markdown takes it for a link
    also = f" Takes {', '.join(f'`{flag}`' for flag in flags)}." * bool(flags)
    return f"### `{usage}`\n\n{words}{also}\n\n{listed}".strip()


def commands_of(group, path="prefect-finetune"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_of(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def reference():
    shared = (
        "Each follows `prefect-finetune`, and has examples under `--help`. `--param NAME=VALUE` (`-p`) is as in "
        "`prefect deployment run`, `--json` prints [one object](results.md), and `--verbose` shows Prefect's "
        "and the libraries' messages too."
    )
    commands = [_command(*each) for each in commands_of(main)]
    return "\n\n".join([_INTRODUCTION, "## Parameters", *_parameters(), "## Commands", shared, *commands]) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
