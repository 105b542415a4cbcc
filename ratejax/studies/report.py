"""A sweep's report, as files."""

import re
from pathlib import Path

from ratejax.analysis.runs import make_folder
from ratejax.plots.style import FigureFormat
from ratejax.studies import summaries, tables
from ratejax.studies.ablation import ablation_figures
from ratejax.studies.outcomes import Outcome
from ratejax.studies.selection import Criterion, grouped, methods


def write_report(
    outcomes: list[Outcome],
    out: str | Path,
    *,
    select: Criterion = "nll",
    format: FigureFormat = "png",
) -> list[tables.Table]:
    """Write the tables of a sweep as Markdown, LaTeX and CSV, and any ablation's figures.

    Args:
        outcomes: The runs, from `read_sweep`.
        out: The folder to write in. An earlier report there is replaced.
        select: The validation metric that chooses each objective's setting.
        format: The figures' file type.

    Returns:
        The table of wins, if there are objectives to compare, and each model's table. Each has a
        `title`, a `caption`, `heads` and `rows` of text.
    """
    out, found = Path(out).expanduser(), methods(outcomes, select)
    pairs = list(grouped(found, lambda x: (x.data, x.model)).values())
    wins = summaries.win_records(found)
    main = [summaries.wins_table(wins, select)] if wins else []
    main += map(summaries.model_table, pairs)
    searched = (pair for pair in pairs if any(len(x.settings) > 1 for x in pair))
    every = [*main, *map(summaries.settings_table, searched)]

    make_folder(out)
    figures = []
    for i, pair in enumerate(pairs, 1):
        stem = re.sub(r"[^\w.-]+", "_", f"{pair[0].data}-{pair[0].model}", flags=re.ASCII)[:100]
        for kind, figure in ablation_figures(pair).items():
            figures.append(f"ablation{i}-{stem}-{kind}.{format}")
            figure.savefig(out / figures[-1])
    (out / "report.md").write_text(tables.markdown(every, figures), encoding="utf-8")
    (out / "report.tex").write_text(tables.latex(every), encoding="utf-8")
    settings = [(method, setting) for method in found for setting in method.settings]
    runs = [(method, run) for method, setting in settings for run in setting.runs]
    tables.write_csv(out / "wins.csv", wins, summaries.WIN_COLUMNS)
    tables.write_csv(out / "settings.csv", [summaries.setting_record(*x) for x in settings])
    tables.write_csv(out / "runs.csv", [summaries.run_record(*x) for x in runs])
    return main
