"""`gputrail export FORMAT`: stored data in the forms that other tools read."""

import typer

app = typer.Typer(
    help="Write stored data in a form that another tool reads.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
