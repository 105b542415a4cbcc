import csv
import json
import os
import re
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ratejax as rj
from ratejax.cli import main
from ratejax.evaluation import figures
from ratejax.evaluation.candidates import Reading, read_candidates
from ratejax.evaluation.findings import gather

pytestmark = pytest.mark.optimized
N = 797
RNG = np.random.default_rng(0)
LOSSES = np.round(64 * RNG.exponential(size=(2, N))) / 64
DOC = np.arange(N) // 20
HARD = LOSSES[0] + RNG.random(40)[DOC] + 3 * (DOC == 7)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, **arrays):
        """The command's words on one line, or its JSON."""
        if arrays:
            np.savez("losses.npz", **arrays)
        main(["analyze", *["losses.npz"] * bool(arrays), *flags.split()])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else " ".join(printed.split())

    return run


@pytest.fixture
def _no_figures(monkeypatch):
    monkeypatch.setattr(figures, "NAMES", ())


@pytest.mark.usefixtures("_no_figures")
@pytest.mark.parametrize("flag", ["", "--json"])
@pytest.mark.parametrize("buffering", [1, -1])
def test_a_reader_that_leaves_costs_no_file_and_no_message(run, flag, buffering):
    reader, writer = os.pipe()
    os.close(reader)
    with (
        open(writer, "w", buffering) as pipe,
        redirect_stdout(pipe),
        pytest.raises(SystemExit) as ended,
    ):
        run(f"--weights {flag}", only=LOSSES[0])
    assert ended.value.code == 1
    assert len(Path("ratejax-analysis/weights.csv").read_text().splitlines()) == 1 + N


def test_the_answers_the_figures_and_the_weights(run):
    arrays = {"=[red]$a$\x1b": HARD, "worse": HARD + LOSSES[1] / 4, "doc": DOC}
    words = run("--group doc --paired --perplexity --weights", **arrays)
    assert words.startswith(r"Take =[red]$a$\x1b: beyond chance, it is better on average and in")
    assert re.search(
        r"1\. .*perplexity.*2\. .*90\.5%.*3\. .*mean loss: 7 .*4\. .*5\. .*low tail", words
    )
    written = sorted(x.name for x in Path("ratejax-analysis").glob("[!.]*"))
    assert written == ["cgf.png", "inverse_rate.png", "rate.png", "tails.png", "weights.csv"]
    with open("ratejax-analysis/weights.csv", newline="") as file:
        rows = list(csv.DictReader(file))[:N]
    assert rows[25] | {"loss": "", "weight": ""} == {
        "model": "'=[red]$a$\x1b", "id": "25", "token": "", "group": "1", "loss": "", "weight": "",
    }  # fmt: skip
    q = (1 - rj.implicit_weights(HARD, s=0.1, tail="upper")) / N
    assert_allclose([float(x["weight"]) for x in rows], q, 1e-3)


def test_the_json_is_what_the_library_gives(run):
    other = HARD + LOSSES[1] / 4
    found = run("--group doc --paired --json --s 0.05", a=HARD, b=other, doc=DOC)
    assert list(found) == ["a", "b"]
    for key, s in ("mean", 0.0), ("tail", 0.05):
        band = rj.bootstrap(rj.kl_dro, HARD, s, minus=other, paired=True, groups=DOC)
        pair, back = found["a"]["versus"]["b"][key], found["b"]["versus"]["a"][key]
        assert_allclose([pair[x] for x in ("difference", "low", "high")], band, 1e-4)
        assert (pair["verdict"], back["verdict"], back["low"]) == ("lower", "higher", -pair["high"])
    for key, curve in ("kl_dro", rj.kl_dro), ("inverse_rate", rj.inverse_rate):
        band = rj.bootstrap(curve, HARD, found["a"][key]["s"], groups=DOC)
        ends = [found["a"][key][x] for x in ("estimate", "low", "high")]
        assert_allclose(np.array(ends, float), band, 1e-4)
    q = np.bincount(DOC, 1 - rj.implicit_weights(HARD, s=0.05, tail="upper")) / N
    worst = found["a"]["worst"]
    assert [x["id"] for x in worst["groups"]] == np.argsort(-q)[:5].tolist()
    assert [x["id"] for x in worst["examples"]] == np.argsort(-HARD)[:5].tolist()


@pytest.mark.usefixtures("_no_figures")
def test_an_open_comparison_says_what_would_settle_it(run):
    noise = LOSSES[1] - LOSSES[1].mean()
    arrays = {"a": LOSSES[0], "b": LOSSES[0] + noise + 0.03}
    assert re.search(
        r"^No clear winner.*about 6,\d00 such", run("--paired --independent", **arrays)
    )
    found = run("--paired --independent --json --candidates 20", **arrays)["a"]
    assert_allclose(
        found["versus"]["b"]["examples_needed"], rj.examples_needed(*arrays.values()), 0.05
    )
    assert_allclose(found["selection_gap"]["gap"], rj.selection_gap(LOSSES[0], 20), 1e-4)


@pytest.mark.usefixtures("_no_figures")
def test_the_mean_and_the_bad_tail_may_choose_differently(run):
    words = run("--paired --independent", risky=3 * LOSSES[0], safe=3.5 + LOSSES[1] / 9)
    assert re.match(r"Take risky.* If the population may shift, take safe\.", words)


def test_luck_is_not_understated_for_rare_errors(run):
    found = run("--independent --json --candidates 20", a=np.arange(N) % 400 == 0, b=DOC % 9 == 0)
    assert found["a"]["selection_gap"]["high"] > stats.beta.isf(0.05 / 20, 3, N - 2)
    assert run("--json", a=0 * HARD, b=0 * HARD + 1)["a"]["selection_gap"]["high"] is None


def test_a_table_shares_its_level_among_its_pairs(run):
    noise = stats.norm.ppf((np.arange(N) * 101 % N + 0.5) / N)
    arrays = {"a": LOSSES[0], "b": LOSSES[0] + noise + 2.2 / N**0.5}
    flags = "--paired --independent --json"
    assert run(flags, **arrays)["a"]["versus"]["b"]["mean"]["verdict"] == "lower"
    pair = run(flags, **arrays, c=LOSSES[1], d=HARD)["a"]["versus"]["b"]["mean"]
    assert_allclose(
        (pair["high"] - pair["low"]) / 2 / pair["error"], stats.norm.isf(0.025 / 6), 0.01
    )


@pytest.mark.usefixtures("_no_figures")
def test_the_talk_s_questions_come_last(run):
    arrays = {"a": LOSSES[0], "wide": 2 * LOSSES[0], "like_wide": 2.001 * LOSSES[0][::-1]}
    arrays |= {"fit": LOSSES[1] / 1000, "wide_train": LOSSES[1] / 500}
    flags = "--train a=fit --parameters 10000 --independent"
    talk = run(flags, **arrays).partition("5. ")[2]
    for sentence in (
        "a and wide interpolate",
        "a is smoother than wide",
        "For a and wide, the PAC-Chernoff bound saturates: it asks more than the sample can show, "
        "and only repeats the mean loss.",
        "the least bound is that of a.",
        "a may be better than",
    ):
        assert sentence in talk
    found = run(f"{flags} --json", **arrays)
    bound = found["wide"]["pac_chernoff"]
    assert bound["s"] == pytest.approx((10_000 * 32 * np.log(2) + np.log(20)) / N)
    assert bound["bound"] == pytest.approx(2 * LOSSES[0].mean() + LOSSES[1].mean() / 500, 1e-5)
    verdicts = [found["wide"]["versus"][x]["verdict"] for x in ("a", "like_wide")]
    assert verdicts == ["rougher", "cannot tell"]


@pytest.mark.usefixtures("_no_figures")
def test_the_words_claim_no_more_than_the_samples_show(run):
    fits = {"shifted_train": LOSSES[1] / 1000, "wide_train": LOSSES[1] / 1000}
    words = run("--paired --parameters 10000", shifted=LOSSES[0] + 3, wide=2 * LOSSES[0], **fits)
    assert "contradict the bound of shifted" in words
    assert "least bound" not in words
    assert "By its smoothness" not in words
    rare = np.float32(np.arange(N) % 10 == 0)
    words = run("--paired --independent", awful=1 - rare, good=2 * rare)
    assert re.search(r"awful is smoother than good.*order reverses", words)
    assert "No interval for heavy: the tail is heavy" in run("", heavy=np.exp(3 * LOSSES[0]))


def test_json_depends_on_the_losses_alone(run):
    np.save("a.npy", LOSSES[0].astype(">f8"))
    np.savetxt("c.csv", LOSSES[0])
    found = run("a.npy --json")["a"]
    assert found == run("--json", other=LOSSES[0].astype("f2")[:, None])["other"]
    assert found == run("c.csv --json")["c"]
    shifted = run("--json", far=1e8 + LOSSES[0])["far"]
    assert_allclose(shifted["inverse_rate"]["estimate"], found["inverse_rate"]["estimate"], 1e-6)


@pytest.mark.usefixtures("_no_figures")
def test_certificates_hold_together_and_need_the_groups_of_dependent_rows(run):
    found = run("--upper 3 --json", a=LOSSES[0], b=HARD, doc=DOC)
    expected = rj.certify(np.minimum(LOSSES[0], 3), upper=3, delta=0.025).bound
    assert_allclose(found["a"]["certificate"]["mean"], expected, 1e-5)
    assert found["a"]["certificate"]["clipped"] == np.mean(LOSSES[0] > 3)
    assert found["b"]["certificate"]["mean"] is None
    assert "No certificate for b: neighbouring rows evidently" in run("--upper 3 losses.npz")
    grouped = run("--upper 3 --group doc --json losses.npz")["b"]["certificate"]
    expected = rj.certify(np.minimum(HARD, 3), upper=3, delta=0.025, groups=DOC).bound
    assert_allclose(grouped["mean"], expected, 1e-5)


def test_run_folders_supply_their_sizes_pairing_and_errors(run):
    from ratejax.training import RunConfig, train

    for seed in 0, 1:
        _, done = train(
            RunConfig(model="mlp", epochs=1, subset=64, seed=seed), f"seed{seed}", progress=False
        )
    found = run("seed0 seed1 --json")["seed1"]
    parameters = 65 * 512 + 2 * 513 * 512 + 5130
    assert found["pac_chernoff"]["s"] == pytest.approx(
        (parameters * 32 * np.log(2) + np.log(20)) / 64
    )
    assert found["versus"]["seed0"]["paired"]
    assert (found["interpolates"], found["units"]) == (False, "examples")
    errors = round(N * (1 - done.metrics["test"]["top1"]))
    assert_allclose(
        found["error_rate"]["mean"], stats.beta.isf(0.025, errors + 1, N - errors), 1e-4
    )


def test_no_file_of_the_user_s_is_replaced(run):
    flags = "--json --weights"
    run(flags, a=LOSSES[0])
    run(flags, a=LOSSES[1])
    (path := Path("ratejax-analysis/weights.csv")).write_text("mine")
    with pytest.raises(SystemExit, match=r"would replace weights\.csv"):
        run(flags, a=LOSSES[0])
    assert path.read_text() == "mine"


def test_the_legend_of_fifty_models_fits_beside_its_axes(tmp_path):
    np.savez(tmp_path / "x.npz", **{f"a model with a long name {i}": HARD + i for i in range(50)})
    evidence = gather(read_candidates([tmp_path / "x.npz"], Reading(), []), 0.1)
    figure = next(figures.figures(evidence, 0.1))
    legend = figure.legends[0].get_window_extent()
    assert len(figure.legends[0].get_texts()) == 51
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert not any(ax.get_tightbbox().overlaps(legend) for ax in figure.axes)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("missing.npy", "no file or folder missing.npy"),
        (".", "has no config.json"),
        ("--out gs://bucket/x", "is an address"),
        ("--group typo", "No file holds an array or column 'typo'"),
        ("--s -1", "`s` must be at least 0"),
        ("--delta 0", "between 0 and 1"),
        ("--upper inf", "must be finite"),
    ],
)
def test_mistakes_end_in_a_message(run, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(flags, a=LOSSES[0])
