"""The time and memory of bands and of `ratejax analyze`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
import numpy as np
import tyro

import ratejax as rj

FLOOR = """
import jax
from matplotlib.figure import Figure
for name in "abc":
    figure = Figure((5, 3.8), dpi=200, layout="constrained")
    ax = figure.subplots()
    ax.plot([1, 2], label=name)
    ax.legend()
    figure.savefig(f"{name}.png")
"""


def process(folder, *arguments):
    """The seconds and the peak GB of a new Python process."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def save(folder):
    def losses(n):
        return rng.standard_exponential(n, np.float32)

    rng = np.random.default_rng(0)
    for i in range(50):
        np.save(folder / f"m{i}.npy", losses(10_000 + 137 * i))
    np.save(folder / "a.npy", losses(10_000))
    np.savez(folder / "same.npz", **{f"m{i}": losses(10_000) * (1 + i / 50) for i in range(50)})
    table = np.c_[np.arange(10**6) // 100, losses((10**6, 2))]
    np.savetxt(folder / "table.csv", table, "%.7g", ",", header="doc,a,b", comments="")
    np.savez(folder / "long.npz", a=losses(10**8), doc=np.arange(10**8, dtype=np.int32) // 500)


def command_table():
    title = "ratejax analyze with its figures, against importing JAX and drawing three plain ones"
    row = measure.table(title, "input", "seconds", "times the floor", "peak GB")
    cases = {
        "two files of 10⁴": (["a.npy", "m0.npy"], 3),
        "the same, certified": (["a.npy", "m0.npy", "--upper", "10"], 3),
        "50 files of 50 sizes": ([f"m{i}.npy" for i in range(50)], 3),
        "50 paired models of 10⁴": (["same.npz", "--paired"], 1),
        "a CSV of 2 × 10⁶, in groups": (["table.csv", "--paired", "--group", "doc"], 1),
        "10⁸ in 200,000 groups": (["long.npz", "--group", "doc"], 1),
    }
    with tempfile.TemporaryDirectory() as folder:
        measure.in_new_process(save, Path(folder))
        process(folder, "-c", FLOOR)
        for name, (flags, rounds) in cases.items():
            commands = ["-c", FLOOR], ["-m", "ratejax", "analyze", *flags]
            times = [[process(folder, *x) for x in commands] for _ in range(rounds)]
            (floor, _), (seconds, peak) = np.median(times, axis=0).tolist()
            row(name, seconds, seconds / floor, peak)


def band_table():
    from scipy import stats
    from skfolio.measures import evar

    title = (
        "Paired bands of I⁻¹, against scipy.stats.bootstrap over skfolio's evar, 1,000 resamples"
    )
    row = measure.table(
        title, "losses", "points", "first call, s", "later, s", "SciPy, s", "times faster"
    )
    rng = np.random.default_rng(0)
    for n, points in (3000, 7), (10**4, 100), (10**6, 100):
        first, second = rng.standard_exponential((2, n), np.float32)
        s, rows = np.geomspace(1e-3, 3, points), np.arange(n)

        def band(first=first, second=second, s=s, rows=rows):
            return rj.bootstrap(rj.inverse_rate, first, s, minus=second, paired=True, groups=rows)

        def gap(*pair, s=s[:: points // 3][:3]):
            own, theirs = ([x.mean() + evar(x, 1 - np.exp(-one)) for one in s] for x in pair)
            return np.subtract(own, theirs)

        def peer(pair=(first.astype(float), second.astype(float))):  # noqa: B008
            options = {"paired": True, "vectorized": False, "method": "percentile", "batch": 1}
            return stats.bootstrap(pair, gap, n_resamples=4, **options).standard_error

        start = measure.seconds(band)
        ours, theirs = measure.side_by_side({"ours": band, "peer": peer}, rounds=1).values()
        theirs *= 1000 / 4 * points / 3  # 4 resamples at 3 points are timed
        row(f"{n:,}", points, start, ours, theirs, theirs / ours)


def main():
    """Print the tables."""
    measure.print_machine("matplotlib", "duckdb", "skfolio")
    command_table()
    band_table()


if __name__ == "__main__":
    tyro.cli(main)
