"""CSV, TSV, JSON Lines and Parquet, which DuckDB reads."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np

from ratejax.evaluation import harness
from ratejax.evaluation.columns import Column, Sheet, in_memory, require_fit

_MOST_BYTES = 2**30
_CSV = "read_csv($path, sample_size = -1, auto_type_candidates = ['BOOLEAN', 'BIGINT', 'DOUBLE']{})"
_JSON = "read_json($path, sample_size = -1, maximum_depth = 2, field_appearance_threshold = 0)"
_READERS = {".parquet": "read_parquet($path)", ".pq": "read_parquet($path)"}
_READERS |= dict.fromkeys([".csv", ".tsv", ".txt"], _CSV)
_READERS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], _JSON)
# The columns by which a long table falls into samples.
_PARTS = "model", "model_name", "method", "checkpoint", "split"
_SUMMARY = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|mean|average|avg|overall)\s*:?\s*")


def _unreadable(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"{path} cannot be read as a table ({cause}). Save it in UTF-8 with one kind of line end: "
        "any headings in one row, then a row for each example, and nothing else."
    )


def _unnamed(db: duckdb.DuckDBPyConnection) -> bool:
    """Whether DuckDB found no headings."""
    return all(re.fullmatch(r"column\d+", x[0]) for x in db.execute("FROM t LIMIT 0").description)


def _hints(path: Path) -> str:
    """Among mere numbers, DuckDB splits at decimal commas and skips the headings. These help."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(2**16)
    separator = next((x for x in "\t;," if x in line), ";")
    # pandas leaves the heading of its index empty, which looks like a missing number.
    return f", delim = '{separator}'" + ", header = true" * line.startswith(separator)


@contextmanager
def _loaded(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection whose table `t` is the file."""
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise ValueError(
            f"{path} has {size / 2**30:.1f} GB, and tables are read up to 1 GB. Save the losses "
            "with np.savez, which is streamed."
        )
    settings = dict.fromkeys(["autoinstall_known_extensions", "autoload_known_extensions"], "false")
    # DuckDB reads * and [ as a pattern.
    reader, where = _READERS[path.suffix.lower()], {"path": glob.escape(str(path.resolve()))}
    try:
        with duckdb.connect(config={**settings, "temp_directory": ""}) as db:
            db.execute("SET enable_progress_bar = false")
            if "parquet" in reader:
                sizes = "SELECT coalesce(sum(num_values), 0) FROM parquet_metadata($path)"
                require_fit(db.execute(sizes, where).fetchall()[0][0], path)
            db.execute(f"CREATE TABLE t AS FROM {reader.format('')}", where)
            if reader == _CSV and _unnamed(db):
                db.execute(f"CREATE OR REPLACE TABLE t AS FROM {_CSV.format(_hints(path))}", where)
            single = len(db.execute("FROM t LIMIT 0").description) == 1
            # In a single column, only the end has empty rows: the others are missing losses.
            last = " AND rowid > (SELECT max(rowid) FROM t WHERE COLUMNS(*) IS NOT NULL)"
            empty = "SELECT rowid FROM t WHERE COLUMNS(*) IS NULL" + last * single
            db.execute(f"DELETE FROM t WHERE rowid IN ({empty})")
            yield db
    except duckdb.Error as error:
        cause = " ".join(str(error).splitlines()[:3]).partition("Possible")[0].strip()[:300]
        raise _unreadable(path, cause) from error


def _lists(path: Path, name: str | None, rows: np.ndarray) -> Column:
    """A column with a list of numbers in each row. A missing number is NaN."""
    array = np.empty(len(rows), object)
    for i, row in enumerate(rows):
        array[i] = np.empty(0) if row is np.ma.masked else np.ma.filled(row, np.nan)
    return in_memory(path, name, array)._replace(dtype=np.dtype(float), ragged=True)


def _column(db: duckdb.DuckDBPyConnection, path: Path, name: str, kind: str) -> Column:
    quoted = '"{}"'.format(name.replace('"', '""'))

    def fetched(expression: str) -> np.ndarray:
        return np.ma.asarray(db.execute(f"SELECT {expression} AS x FROM t").fetchnumpy()["x"])

    def with_gaps(values: np.ndarray, filler: object, dtype: type) -> Column:
        gaps = np.ma.getmaskarray(values)
        filled = np.where(gaps, filler, values.data).astype(dtype) if gaps.any() else values.data  # pyright: ignore
        fault = f"has an empty cell in data row {gaps.argmax() + 1}. Fill it in, or delete the row"
        return in_memory(path, name, np.asarray(filled))._replace(fault=fault * int(gaps.any()))

    if re.fullmatch(r"BOOLEAN|U?(TINY|SMALL|BIG)INT|U?INTEGER", kind):
        return with_gaps(fetched(quoted), np.nan, float)
    if re.fullmatch(r"FLOAT|DOUBLE|DECIMAL\([\d, ]*\)", kind):
        return with_gaps(fetched(f"{quoted}::DOUBLE"), np.nan, float)

    text = f"trim(replace({quoted}::VARCHAR, '\N{NO-BREAK SPACE}', ' '), ' \t')"
    number = f"TRY_CAST(replace(replace({text}, '\N{MINUS SIGN}', '-'), ',', '.') AS DOUBLE)"
    listed = (
        f"TRY_CAST({text} AS DOUBLE[])" if kind == "VARCHAR" else f"TRY_CAST({quoted} AS DOUBLE[])"
    )
    tests = (
        text,
        number,
        f"CASE WHEN list_count({listed}) > 0 OR {text} = '[]' THEN 1 END",
        # 1,234 may be either number; 0,123 and 1,23 cannot.
        rf"CASE WHEN regexp_full_match({text}, '-?[1-9]\d{{0,2}},\d{{3}}') THEN 1 END",
        f"CASE WHEN contains({text}, ',') THEN 1 END",
        rf"CASE WHEN regexp_full_match({text}, '0\d+|\d{{16,}}') THEN 1 END",
    )
    query = f"SELECT {', '.join(f'count({x})' for x in tests)} FROM t"
    count, numbers, lists, thousands, commas, codes = db.execute(query).fetchall()[0]
    if count and lists == count:
        return _lists(path, name, fetched(listed))
    if count and numbers == count and not codes and not 0 < thousands == commas:
        return with_gaps(fetched(number), np.nan, float)

    column = with_gaps(fetched(text), "", object)._replace(fault="")
    if 0 < thousands == commas and numbers == count:
        fault = "has numbers such as 1,234, whose comma is ambiguous. Save them as 1.234 or 1234"
    elif 2 * numbers > count > numbers:
        row = int(np.argmax(np.ma.getmaskarray(fetched(number)) & (column.whole() != "")))
        fault = f"holds {column.at([row])[0][:40]!r} in data row {row + 1}, among numbers. Mend it"
    else:
        fault = ""
    return column._replace(fault=fault)


def _refuse_other_rows(columns: list[Column]) -> None:
    """Refuse a table with a title or a row of totals, or whose first row may be its headings."""
    first, *others = columns
    if not others and first.dtype == object and re.search("[,;\t`]", first.label):
        raise _unreadable(first.path, "its lines differ in their number of cells")
    if not others and re.search(r"\d +-?\d", first.label):
        raise _unreadable(first.path, "it needs commas, and headings that are not numbers")
    if first.name != "column0" and any(
        x.fault and re.fullmatch(r"column\d+", x.label) for x in others
    ):
        raise _unreadable(first.path, "a title or a second row of headings stands above the data")
    if all(re.fullmatch(r"column\d+", x.label) for x in columns):
        values = first.whole()
        lone_integer = (
            first.dtype.kind == "f" and values[0] % 1 == 0 and np.mean(values % 1 == 0) < 0.01
        )
        if others or lone_integer or not (first.numeric or first.fault):
            raise _unreadable(first.path, "it needs a row of headings that are not numbers")
    for column in columns:
        if column.dtype.kind == "f" and not column.ragged and column.shape[0] > 9:
            values = column.whole()
            if (
                values[:-1].std()
                and np.any(values % 1)
                and np.isclose(values[:-1].sum(), values[-1], 1e-4, 0)
            ):
                raise ValueError(f"{column} ends in the sum of its other rows. Delete that row.")
        if column.dtype == object and not column.ragged and column.shape[0] > 2:
            *rest, last = column.whole()
            if _SUMMARY.fullmatch(last) and last not in rest and column.name != "token":
                raise ValueError(
                    f"{column} ends in a row {last!r}, which is no example. Delete it."
                )


def _parts(path: Path, columns: list[Column]) -> list[Sheet]:
    """The table, or a sheet for each model and split that its rows name."""
    keys = [x for x in columns if str(x.name).lower() in _PARTS and not x.ragged]
    # A column of losses may be called `model` too, but its values do not repeat so.
    keys = [x for x in keys if 1 < len(set(x.whole())) <= x.shape[0] / (10 if x.numeric else 1)]
    if not keys:
        return [Sheet(path, columns, table=True)]
    parts = np.stack([x.whole().astype(str) for x in keys], axis=1)
    names, first, which = np.unique(parts, return_index=True, return_inverse=True, axis=0)
    rest = [x for x in columns if x.name not in {key.name for key in keys}]
    return [
        Sheet(path, [x.taken(which.ravel() == i) for x in rest], ("_".join(names[i]),), True)
        for i in np.argsort(first)
    ]


def read_table(path: Path, metrics: tuple[str, ...], notes: list[str]) -> list[Sheet]:
    """The columns of a table. `metrics` choose among those of an evaluation harness's log."""
    with _loaded(path) as db:
        kinds = {name: kind for name, kind, *_ in db.execute("DESCRIBE t").fetchall()}
        counts = db.execute("SELECT count(COLUMNS(*)) FROM t").fetchall()[0]
        filled = [name for name, count in zip(kinds, counts, strict=True) if count]
        if not any(counts):
            raise ValueError(f"{path} is empty. Save a row for each example.")
        require_fit(db.execute("SELECT count(*) FROM t").fetchall()[0][0] * len(kinds), path)
        is_log = harness.is_log(kinds)
        wanted = [x for x in filled if not is_log or harness.is_needed(x)]
        columns = [_column(db, path, name, kinds[name]) for name in wanted]
    if blank := [x for x in kinds if x not in filled and not re.fullmatch(r"column\d+", x)]:
        notes.append(f"These columns of {path} are empty, and left out: {', '.join(blank)}.")
    if is_log:
        return [harness.sheet(path, columns, metrics, notes)]
    if columns[0].shape == (1,) and any(x.ragged for x in columns):  # an object of lists
        columns = [in_memory(path, x.name, x.whole()[0]) if x.ragged else x for x in columns]
    _refuse_other_rows(columns)
    return _parts(path, columns)
