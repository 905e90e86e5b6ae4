"""How the demo's headings, code and tables look."""

from rich.console import Console
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table


def introduce(console: Console, title: str, story: str, code: str) -> None:
    console.print()
    console.rule(f"[bold]{title}", align="left", style="dim")
    console.print(story)
    syntax = Syntax(code, "python", theme="ansi_dark", word_wrap=True)
    console.print(Padding(syntax, (1, 0, 1, 2), expand=False))


def figures(title: str, *columns: str) -> Table:
    """Return a table of labels, with columns of numbers."""
    table = Table(box=None, padding=(0, 0, 0, 2))
    table.add_column(title)
    for column in columns:
        table.add_column(column, justify="right")
    return table
