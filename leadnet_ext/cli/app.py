"""The table of commands. Each imports torch inside its function, so that ``--help`` is quick."""

from importlib import import_module

import typer

# Command NAME is the function NAME of leadnet_ext/cli/NAME.py.
COMMANDS = ["demo", "train", "eval", "predict", "embed", "report", "info"]

app = typer.Typer(
    help="Train, evaluate and apply LeadNet few-shot classifiers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for _name in COMMANDS:
    app.command(_name)(getattr(import_module(f"leadnet_ext.cli.{_name}"), _name))
