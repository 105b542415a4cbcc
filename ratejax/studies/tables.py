"""Tables as Markdown and LaTeX. Their text stays text in each."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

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
