import io
import json
import pickle
import zipfile

import duckdb
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

from ratejax.analysis import influence
from ratejax.analysis.held_out import held_out
from ratejax.evaluation import columns, samples
from ratejax.evaluation.candidates import Reading, read_candidates

LOSSES = np.arange(60) % 7
A, B, DOC = LOSSES / 4, LOSSES[::-1] / 8, np.arange(60) // 6


@pytest.fixture(autouse=True)
def _small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(columns, "BLOCK", 32)


def read(*paths, notes=None, **options):
    return read_candidates(paths, Reading(**options), [] if notes is None else notes)


def joined(model, field="losses"):
    return np.concatenate([getattr(chunk, field) for chunk in model.source.chunks()])


def write(name, lines, encoding="utf-8"):
    with open(name, "w", encoding=encoding, newline="") as file:
        file.writelines(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines)
    return name


def content(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["u1", ">i2", "i8", "f2", "<f4", ">f4", ">f8", np.longdouble])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1)])
def test_any_dtype_byte_order_and_vector_shape(tmp_path, kind, shape):
    np.save(tmp_path / "a.npy", array := np.asfortranarray(LOSSES.astype(kind).reshape(shape)))
    np.savez_compressed(tmp_path / "b.npz", array)
    models = read(tmp_path / "a.npy", tmp_path / "b.npz")
    assert list(models) == ["a", "b"]
    for model in models.values():
        assert_array_equal(joined(model), LOSSES)
        assert_allclose(model.summary[:4], (60, LOSSES.mean(), LOSSES.var(), 0), 1e-14)


def torch_like(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps([1.0]))


@pytest.mark.parametrize(
    ("cause", "data"),
    [
        ("is empty", b""),
        ("is empty", content(np.save, [])),
        ("is empty", content(np.savez)),
        ("truncated", content(np.save, LOSSES)[:20]),
        ("truncated", content(np.save, LOSSES)[:-1]),
        ("truncated", content(np.savez, LOSSES)[:-30]),
        ("damaged", content(np.savez, LOSSES).replace(b"\x06" + bytes(7), b"\x05" + bytes(7), 1)),
        ("goes on after", 2 * content(np.save, LOSSES)),
        ("pickled", pickle.dumps(LOSSES)),
        ("pickled", content(np.save, {"a": 1})),
        ("pickled", content(torch_like)),
        ("not an .npy", b"0.1\n0.2\n"),
        ("NaN at index 1", content(np.savez, x=[1, np.nan])),
        ("inf at index 0", content(np.save, [np.inf, 1])),
        ("token losses or logits", content(np.save, np.ones((9, 10)))),
        ("not losses", content(np.savez, logits=np.ones((60, 3)), y_test=LOSSES)),
        ("one or two axes", content(np.save, np.ones((2, 3, 4)))),
        ("seems to be padded", content(np.save, np.tril(np.ones((9, 9))))),
        ("NaN at index 1, 1", content(np.save, [[1, 2, np.nan], [1, np.nan, 3]])),
        ("--values log-likelihoods", content(np.save, -A)),
        ("single number", content(np.save, 0.3)),
        ("not real numbers", content(np.save, [1j, 2])),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause, data):
    (tmp_path / "bad.npy").write_bytes(data)
    with pytest.raises(ValueError, match=rf"bad\.npy.*{cause}"):
        read(tmp_path / "bad.npy")


def training_means(models):
    return {name: x.training and x.training.mean for name, x in models.items()}


def test_training_losses_find_their_model_and_never_compete(tmp_path):
    names = "a", "a_train", "b_test_losses", "b_train_losses", "constrained", "fit", "train_x"
    np.savez(
        path := tmp_path / "all.npz", **{name: [i - 0.5, i + 0.5] for i, name in enumerate(names)}
    )
    models = read(path, notes=(notes := []))
    assert training_means(models) == {"a": 1, "b_test_losses": 3, "constrained": None, "fit": None}
    assert "train_x is read as training losses of no known model" in notes[-1]
    assert "train_x" in read(path, held_out=["train_x"])
    models = read(path, train=["constrained=fit", "a=train_x"])
    assert training_means(models) == {"a": 6, "b_test_losses": 3, "constrained": 5}
    assert training_means(read(path, arrays=["a", "fit"], train=["fit"])) == {"a": 5}
    with pytest.raises(ValueError, match="Add held-out losses"):
        read(path, arrays=["a_train"])
    with pytest.raises(ValueError, match="names 'typo'"):
        read(path, train=["typo"])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["adv_train", "baseline"], {"baseline": None}),
        (["adv_training", "baseline"], {"adv_training": None, "baseline": None}),
        (["adv_training", "adv"], {"adv_training": None, "adv": None}),
        (["adv_training", "adv_training_train"], {"adv_training": 1}),
        (["training", "baseline"], {"baseline": 0}),
        (["adv_training_loss", "adv_test_loss"], {"adv_test_loss": 0}),
        (["train", "baseline"], {"baseline": 0}),
        (["trainLoss", "testLoss"], {"testLoss": 0}),
        (["trainloss2", "testloss1", "testloss2"], {"testloss1": None, "testloss2": 0}),
        (["train", "val", "test"], {"test": 0}),
    ],
)
def test_names_as_people_give_them(tmp_path, names, expected):
    np.savez(
        path := tmp_path / "all.npz", **{name: [i - 0.5, i + 0.5] for i, name in enumerate(names)}
    )
    assert training_means(read(path)) == expected


def test_files_of_one_name_stay_apart(tmp_path):
    for i, folder in enumerate("ab"):
        (tmp_path / folder).mkdir()
        np.savez(tmp_path / folder / "losses.npz", test=np.ones(3 + i), train=[i, i])
    paths = [tmp_path / folder / "losses.npz" for folder in "aba"]
    assert training_means(read(*paths)) == {"a/losses/test": 0, "b/losses/test": 1}
    with pytest.raises(ValueError, match="one size"):
        read(*paths, paired=True)


def csv_lines(separator=",", point=".", heads=("doc", "a", "b")):
    rows = zip(DOC, A, B, strict=True)
    return [separator.join(heads), *(separator.join(map(str, x)).replace(".", point) for x in rows)]


def parquet():
    duckdb.read_csv(write("x.csv", csv_lines())).write_parquet("x.parquet")
    return "x.parquet"


def tensors():
    save_file(
        {"a": A.astype(jnp.bfloat16)[None], "b": B[:, None].copy(), "doc": DOC}, "x.safetensors"
    )
    return "x.safetensors"


FORMS = {
    "csv": lambda: write("x.csv", csv_lines()),
    "tsv": lambda: write("x.tsv", csv_lines("\t")),
    "a pattern for a name": lambda: write("x1.csv", ["other"]) and write("x[1]*.csv", csv_lines()),
    "spreadsheet": lambda: write(
        "x.CSV", [f"{x}\r" for x in [*csv_lines(";", ","), ";;", ""]], "utf-8-sig"
    ),
    "padded cells": lambda: write("x.csv", csv_lines()[:1] + csv_lines("\N{NO-BREAK SPACE}, ")[1:]),
    "pandas' index": lambda: write(
        "x.csv", [f"{i - 1 if i else ''},{x}" for i, x in enumerate(csv_lines())]
    ),
    "long": lambda: write(
        "x.csv",
        [
            "model,doc,loss",
            *(f"{m},{d},{x[i]}" for i, d in enumerate(DOC) for m, x in (("a", A), ("b", B))),
        ],
    ),
    "jsonl": lambda: write(
        "x.jsonl",
        [{"doc": int(d), "text": "=1", "a": a, "b": b} for d, a, b in zip(DOC, A, B, strict=True)],
    ),
    "lists": lambda: write(
        "x.jsonl", [{"doc": d, "a": list(A[d == DOC]), "b": list(B[d == DOC])} for d in range(10)]
    ),
    "lists in a csv": lambda: write(
        "x.csv",
        ["doc,a,b", *(f'{d},"{A[d == DOC].tolist()}","{B[d == DOC].tolist()}"' for d in range(10))],
    ),
    "parquet": parquet,
    "safetensors": tensors,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_losses_and_groups(form):
    models = read(FORMS[form](), group="doc", paired=True)
    assert list(models) == ["a", "b"]
    for model, losses in zip(models.values(), (A, B), strict=True):
        assert_array_equal(joined(model), losses)
        assert_array_equal(joined(model, "groups"), DOC)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "is empty"),
        (["a,b"], "is empty"),
        (["a,b", "0.5,0.5", "0.5,", "0.1,0.2"], "'b' has an empty cell in data row 2"),
        (["a", "0.5", '""', "0.1"], "empty cell in data row 2"),
        (["a,b", "0.5,0.5", "0.5,#N/A", "0.1,0.2"], "'#N/A' in data row 2"),
        (["a;b", "0.5;1,234", "0.5;2,500"], "comma is ambiguous"),
        (["id,a", "x,0.5", "y,1.5", "Mean,1.0"], "'Mean', which is no example"),
        (["Report,,", "id,a,b", "x,0.5,0.5", "y,0.5,0.5"], "a title or a second row"),
        (["a,b", "0.5,0.5", "  ", "0.5,0.5"], "differ in their number of cells"),
        (["100,200", "0.5,0.5", "0.5,0.5"], "headings that are not numbers"),
        (["0", *["0.5"] * 200], "headings that are not numbers"),
        (["0.5 0.5", "0.5 0.25"], "headings that are not numbers"),
        (["a", *["0.5", "0.25"] * 6, "4.5"], "the sum of its other rows"),
        (["unet_dice", "0.5", "0.25"], "If more is better"),
        (["é,a", "é,0.5", "é,0.5"], "Save it in UTF-8"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(lines, cause):
    with pytest.raises(ValueError, match=rf"bad\.csv.*{cause}"):
        read(write("bad.csv", lines, "latin-1"))


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("x.csv", ["a;b", *(f"{a + 0.1};{a + 0.1}".replace(".", ",") for a in A)]),
        ("x.tsv", ["a\tb", *(f"{a + 0.1}\t{a + 0.1}".replace(".", ",") for a in A)]),
        ("x.csv", ["loss", *(f"{a + 0.1}".replace(".", ",") for a in A)]),
        ("x.csv", [",0", *(f"{i},{a + 0.1}" for i, a in enumerate(A))]),
        ("x.csv", ["model,loss", *(f"{rate},{a + 0.1}" for rate in (0.1, 0.01) for a in A)]),
        ("x.json", [{"a": list(A + 0.1), "b": list(A + 0.1), "n": 60}]),
        ("x.json", [list(A + 0.1)]),
    ],
)
def test_tables_of_mere_numbers(name, lines):
    for model in read(write(name, lines)).values():
        assert_array_equal(joined(model), A + 0.1)
        assert not model.source.grouped


def test_what_may_mislead_is_noted():
    lines = ["a_val,b_test,failed", *(f"{int(a > 0)},{a - 1.1}," for a in A)]
    read(write("x.csv", lines), notes=(notes := []))
    for words in "left out: failed", "some validation", "are near 1", "are negative":
        assert words in " ".join(notes)


def test_input_past_the_limits_is_refused(monkeypatch):
    path = parquet()
    monkeypatch.setattr(samples, "MOST_GROUPS", 9)
    with pytest.raises(ValueError, match="over 9 groups"):
        read(path, group="doc")
    monkeypatch.setattr(columns, "MOST_IN_MEMORY", 100)
    with pytest.raises(ValueError, match=r"180 values.*np.savez"):
        read(path)
    with pytest.raises(ValueError, match="is an address"):
        read("https://127.0.0.1/losses.csv")


def test_ids_labels_and_text_are_never_models():
    others = {
        "doc": DOC,
        "writer": 7.0 * DOC,
        "y": A,
        "a_pred": A,
        "note": DOC.astype(str),
        "n": 60,
    }
    np.savez("x.npz", random_labels=A, errors=LOSSES > 3, **others)
    assert list(read("x.npz", notes=(notes := []))) == ["random_labels", "errors"]
    assert all(name in notes[0] for name in others)
    assert list(read("x.npz", arrays=("writer",))) == ["writer"]
    np.savez("x.npz", a=LOSSES > 3, b=LOSSES, passage=DOC)
    assert list(read("x.npz")) == ["a", "b"]
    np.save("a.npy", A), np.save("doc.npy", DOC)
    assert list(read("a.npy", "doc.npy")) == ["a"]
    assert_array_equal(joined(read("a.npy", "doc.npy", group="doc")["a"], "groups"), DOC)


@pytest.mark.parametrize("form", ["mask", "named mask", "nan", "nan in front", "by column"])
def test_the_rows_of_padded_tokens_are_groups(form):
    kept = np.arange(6) < np.arange(10)[:, None] % 6 + 1
    kept = kept[:, ::-1] if form == "nan in front" else kept
    tokens = np.where(kept, A.reshape(10, 6), -100 if "mask" in form else np.nan)
    mask = {"mask": {"attention_mask": 1 * kept}, "named mask": {"real": kept}}.get(form, {})
    np.savez("x.npz", a=np.asfortranarray(tokens) if form == "by column" else tokens, **mask)
    (model,) = read("x.npz", mask="real" if form == "named mask" else None).values()
    assert_array_equal(joined(model), tokens[kept])
    assert_array_equal([joined(model, "groups"), joined(model, "tokens")], np.nonzero(kept))
    assert model.source.grouped


def test_flags_settle_what_is_ambiguous():
    np.save("x.npy", -A.reshape(10, 6) - 1)
    for values, losses in ("losses", -A - 1), ("log-likelihoods", A + 1):
        assert_array_equal(joined(read("x.npy", values=values, group="rows")["x"]), losses)
    np.savez("x.npz", a=A / 2, b=-A)
    assert_array_equal(joined(read("x.npz", arrays=("a",), values="scores")["a"]), 1 - A / 2)
    for values, message in ("log-likelihoods", "Save them alike"), ("scores", "between 0 and 1"):
        with pytest.raises(ValueError, match=message):
            read("x.npz", values=values)


def test_ids_pair_rows_that_are_in_another_order():
    def table(name, losses, rows):
        return write(name, ["id,doc,loss", *(f"00{i},d{DOC[i]},{losses[i]}" for i in rows)])

    first, second = table("a.csv", A, range(60)), table("b.csv", B, range(59, -1, -1))
    models = read(first, second, id="id", group="doc")
    assert_array_equal(joined(models["b"]), B)
    assert models["a"].examples == models["b"].examples is not None
    with pytest.raises(ValueError, match=r"different orders\. Pair the rows with --id id"):
        read(first, second, paired=True)
    with pytest.raises(ValueError, match="same ids once each, such as 0059"):
        read(first, table("c.csv", B, range(59)), id="id")
    with pytest.raises(ValueError, match=r"holds d0 6 times.*--group doc"):
        read(first, id="doc")
    with pytest.raises(ValueError, match="cannot pair"):
        read(first, second, id="doc")


def test_the_logs_of_the_evaluation_harness(tmp_path):
    def log(model, rows, task=""):
        (tmp_path / model).mkdir()
        return write(
            f"{model}/samples_task_{model}.jsonl",
            [
                {"doc_id": i, "doc": {"q": i or "x"}, "target": "1", "resps": [[["-1.5", "False"]]]}
                | {"filter": filter, "metrics": ["acc"], "doc_hash": f"{task}h{i}"}
                | {"acc": float(A[i] > 1 and filter == "strict"), "perplexity": -A[i]}
                | {"bits_per_byte": [-3 * B[i], 3]}
                for filter in ("strict", "loose")
                for i in rows
            ],
        )

    paths = log("small", range(60)), log("large", range(59, -1, -1))
    for metric, losses in ((), A <= 1), (("perplexity",), A), (("bits_per_byte",), B):
        models = read(*paths, arrays=metric, values="scores")
        assert list(models) == ["small", "large"]
        assert_array_equal(joined(models["large"]), losses)
        assert models["large"].examples
        assert models["large"].source.independent
    with pytest.raises(ValueError, match="other documents"):
        read(paths[0], log("third", range(60), "other"))


@pytest.mark.optimized
@pytest.mark.parametrize("options", [{"group": "doc"}, {"independent": True}, {}])
def test_a_long_file_becomes_sketches_with_the_same_curve_and_variance(monkeypatch, options):
    monkeypatch.setattr(columns, "BLOCK", 7001)
    monkeypatch.setattr(samples, "MOST_HELD", 1000)
    monkeypatch.setattr(samples, "_SKETCHES", 128)
    monkeypatch.setattr(samples, "_BUFFER", 128)
    rng, documents = np.random.default_rng(0), np.arange(30_000) // 30
    losses = 1e8 + rng.exponential(size=30_000) + rng.random(1000)[documents]
    losses = np.sort(losses) if "independent" in options else losses
    np.savez("long.npz", a=losses, doc=documents)
    model = read("long.npz", **options)["a"]
    assert_allclose(model.summary[:4], [30_000, losses.mean(), losses.var(), losses.min()], 1e-7)
    groups = documents if "group" in options else np.arange(30_000) if options else None
    pools = samples.pool(model.source, model.summary), held_out(losses, groups).pool()
    found, whole = (influence.curve(x, np.array([0.5]), False) for x in pools)
    assert_allclose(found.estimate, whole.estimate, 1e-5)
    assert_allclose(found.influence.spread.variance, whole.influence.spread.variance, 0.35)
