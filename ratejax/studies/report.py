"""A sweep's report, as files."""

import re
from pathlib import Path
from typing import NamedTuple

from ratejax.plots.style import FigureFormat, as_bytes
from ratejax.runs.cells import as_csv
from ratejax.runs.outputs import Outputs
from ratejax.studies import summaries, tables
from ratejax.studies.ablation import ablation_figures
from ratejax.studies.outcomes import Outcome, read_sweep
from ratejax.studies.selection import Criterion, Method, grouped, methods
from ratejax.studies.tables import Table


class Report(NamedTuple):
    """What `write_report` found and wrote.

    Attributes:
        folder: The folder of its files.
        outcomes: The runs, as `read_sweep` gives them.
        tables: The table of wins, if there are objectives to compare, and each model's table. Each
            has a `title`, a `caption`, and `heads` and `rows` of text.
    """

    folder: Path
    outcomes: list[Outcome]
    tables: list[Table]


def _figures(pairs: list[list[Method]], format: FigureFormat) -> dict[str, bytes]:
    files = {}
    for i, pair in enumerate(pairs, 1):
        stem = re.sub(r"[^\w-]+", "_", f"{pair[0].data}-{pair[0].model}", flags=re.ASCII)[:100]
        for kind, figure in ablation_figures(pair).items():
            files[f"ablation{i}-{stem}-{kind}.{format}"] = as_bytes(figure, format)
    return files


def write_report(
    folder: str | Path,
    out: str | Path | None = None,
    *,
    select: Criterion = "nll",
    format: FigureFormat = "png",
) -> Report:
    """Write the tables of a sweep as Markdown, LaTeX and CSV, and any ablation's figures.

    Args:
        folder: The sweep's folder, as in `read_sweep`.
        out: The folder to write in, by default `report` in the sweep's. An earlier report there
            is replaced; a file that you wrote or edited never is.
        select: The validation metric that chooses each objective's setting.
        format: The figures' file type.

    Returns:
        A `Report`.
    """
    outcomes = read_sweep(folder)
    found = methods(outcomes, select)
    names = "report.md", "report.tex", "wins.csv", "settings.csv", "runs.csv"
    outputs = Outputs(out or Path(folder, "report"), "report", names)
    pairs = list(grouped(found, lambda x: (x.data, x.model)).values())
    wins = summaries.win_records(found)
    main = [summaries.wins_table(wins, select)] if wins else []
    main += map(summaries.model_table, pairs)
    searched = (pair for pair in pairs if any(len(x.settings) > 1 for x in pair))
    every = [*main, *map(summaries.settings_table, searched)]

    figures = _figures(pairs, format)
    settings = [(method, setting) for method in found for setting in method.settings]
    runs = [(method, run) for method, setting in settings for run in setting.runs]
    texts = (
        tables.markdown(every, figures),
        tables.latex(every, figures),
        as_csv(wins, summaries.WIN_COLUMNS),
        as_csv([summaries.setting_record(*x) for x in settings]),
        as_csv([summaries.run_record(*x) for x in runs]),
    )
    outputs.write(figures | dict(zip(names, map(str.encode, texts), strict=True)), prune=True)
    return Report(outputs.folder, outcomes, main)
