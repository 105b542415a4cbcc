"""`ratejax report`."""

from pathlib import Path

import tyro

from ratejax.cli.output import print_table
from ratejax.plots.style import FigureFormat
from ratejax.studies import write_report
from ratejax.studies.selection import Criterion
from ratejax.studies.summaries import tally


def main(
    folder: tyro.conf.Positional[Path],
    out: Path | None = None,
    select: Criterion = "nll",
    format: FigureFormat = "png",
) -> None:
    """Turn a sweep, finished or not, into tables and figures.

    Args:
        folder: The sweep's folder.
        out: The folder for the report; by default report, inside the sweep's.
        select: The validation metric that chooses each objective's setting.
        format: The figures' file type.
    """
    report = write_report(folder, out, select=select, format=format)
    for table in report.tables:
        print(table.title, table.caption, sep="\n")
        print_table(table.heads, table.rows, table.labels)
    for run in report.outcomes:
        if run.status == "damaged":
            print(
                f"{run.folder} has a damaged config.json or summary.json. Restore it, or delete "
                "the folder and repeat the sweep."
            )
    print(f"Runs: {tally(report.outcomes)}. The report is in {report.folder}")
