"""Tables as Markdown, LaTeX and CSV. Their text stays text in each."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ratejax.training import metrics
from ratejax.training.metrics import Metric

# A report adds these to a run's own, from its validation logits.
METRICS = metrics.METRICS | {
    "temperature": Metric("T", digits=2),
    "scaled_nll": Metric("NLL at T"),
    "scaled_ece": Metric("ECE at T"),
}
_LATEX = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # These would join their neighbour, or be read as an option of the line break before them.
    "-": "-{}",
    "[": "{[}",
    "*": "{*}",
}
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[a3paper,landscape,margin=2cm]{geometry}
\usepackage{booktabs,graphicx,longtable}
\begin{document}
\footnotesize"""


class Table(NamedTuple):
    """Rows of text under a title and a caption. The first `labels` columns are not numbers."""

    title: str
    caption: str
    heads: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int


def number(metric: str, value: float, spread: float = math.nan) -> str:
    """A metric in its unit, and its spread unless that is NaN."""
    unit, digits = 100 if METRICS[metric].accuracy else 1, METRICS[metric].digits
    values = [value * unit] if math.isnan(spread) else [value * unit, spread * unit]
    return " ± ".join(f"{x:.{digits}f}" if x < 1e5 else f"{x:.2e}" for x in values)


def _one_line(text: str) -> str:
    return "".join(x if x.isprintable() else " " for x in text)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", _one_line(text))


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(x, x) for x in _one_line(text))
    return re.sub(r"-\{\}(?!-)", "-", escaped)


def markdown(tables: Iterable[Table], figures: Iterable[str]) -> str:
    """A page of tables, and of figures with plain file names."""
    parts = []
    for title, caption, heads, rows, labels in tables:
        rule = ["---" if i < labels else "---:" for i in range(len(heads))]
        lines = [map(_markdown, heads), rule, *(map(_markdown, row) for row in rows)]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        parts += [f"## {_markdown(title)}", _markdown(caption), body]
    links = (f"{'' if x.endswith('.pdf') else '!'}[{_markdown(x)}]({x})" for x in figures)
    return "\n\n".join([*parts, *links]) + "\n"


def latex(tables: Iterable[Table], figures: Iterable[str]) -> str:
    """A document of tables, and of those figures that pdfLaTeX can read."""
    lines = [_PREAMBLE]
    for title, caption, heads, rows, labels in tables:
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (heads, *rows))
        columns = "l" * labels + "r" * (len(heads) - labels)
        lines += ["", rf"\section*{{{_latex(title)}}}", _latex(caption)]
        lines += [rf"\begin{{longtable}}[l]{{{columns}}}", r"\toprule", head, r"\midrule\endhead"]
        lines += [*body, r"\bottomrule", r"\end{longtable}"]
    lines += [rf"\par\includegraphics{{{x}}}" for x in figures if not x.endswith(".svg")]
    return "\n".join([*lines, "", r"\end{document}", ""])


def as_csv(records: Sequence[dict[str, Any]], columns: Sequence[str] = ()) -> str:
    """Records with the same keys. Text that a spreadsheet would compute gets a leading '."""

    def cell(value: Any) -> Any:
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    writer = csv.DictWriter(text := io.StringIO(), columns or list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: cell(x) for key, x in record.items()} for record in records)
    return text.getvalue()
