"""What `bisect-trt doctor` found, on a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.results import Checkup
from ..core.text import printable
from ..core.version import VERSION


def print_checkup(checkup: Checkup, console: Console) -> None:
    machine = {"bisect-trt": VERSION, "gpu": "none found", "driver": "none found"} | checkup.machine
    for title, facts in (("Machine", machine), ("Packages", checkup.packages), ("Runtimes", checkup.runtimes)):
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        for name, value in facts.items():
            table.add_row(Text(f"  {printable(name)}"), Text(printable(value)))
        console.print(Text(title, "bold"), table, "")
    for problem in checkup.problems:
        console.print(Text.assemble(("Problem: ", "bold red"), printable(problem)), soft_wrap=True)
    if not checkup.problems:
        console.print(Text("No problems found.", "bold green"))
