"""A sweep's report, as files."""

import re
from pathlib import Path
from typing import NamedTuple

from ratejax.plots.style import FigureFormat
from ratejax.runs import make_folder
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


def _write_figures(pairs: list[list[Method]], out: Path, format: FigureFormat) -> list[str]:
    for path in out.iterdir():
        if re.fullmatch(r"ablation\d+-.*-(inverse_rate|nll)\.(png|pdf|svg)", path.name):
            path.unlink()
    names = []
    for i, pair in enumerate(pairs, 1):
        stem = re.sub(r"[^\w-]+", "_", f"{pair[0].data}-{pair[0].model}", flags=re.ASCII)[:100]
        for kind, figure in ablation_figures(pair).items():
            names.append(f"ablation{i}-{stem}-{kind}.{format}")
            figure.savefig(out / names[-1])
    return names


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
        out: The folder to write in, by default `report` in the sweep's. It replaces any report.
        select: The validation metric that chooses each objective's setting.
        format: The figures' file type.

    Returns:
        A `Report`.
    """
    outcomes = read_sweep(folder)
    out, found = Path(out or Path(folder, "report")).expanduser(), methods(outcomes, select)
    pairs = list(grouped(found, lambda x: (x.data, x.model)).values())
    wins = summaries.win_records(found)
    main = [summaries.wins_table(wins, select)] if wins else []
    main += map(summaries.model_table, pairs)
    searched = (pair for pair in pairs if any(len(x.settings) > 1 for x in pair))
    every = [*main, *map(summaries.settings_table, searched)]

    make_folder(out)
    figures = _write_figures(pairs, out, format)
    (out / "report.md").write_text(tables.markdown(every, figures), encoding="utf-8")
    (out / "report.tex").write_text(tables.latex(every, figures), encoding="utf-8")
    settings = [(method, setting) for method in found for setting in method.settings]
    runs = [(method, run) for method, setting in settings for run in setting.runs]
    tables.write_csv(out / "wins.csv", wins, summaries.WIN_COLUMNS)
    tables.write_csv(out / "settings.csv", [summaries.setting_record(*x) for x in settings])
    tables.write_csv(out / "runs.csv", [summaries.run_record(*x) for x in runs])
    return Report(out, outcomes, main)
