"""Temperature scaling, reports and dry runs: python benchmarks/studies.py"""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
from measure import in_new_process, peak_gigabytes, print_machine, seconds, side_by_side, table
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

import ratejax as rj
from ratejax.data import cifar
from ratejax.studies.timing import Timer
from ratejax.training import RunConfig, keep_freed_memory
from ratejax.training.devices import DeviceData

FAMILIES = [
    ("resnet20", "resnet56"),
    ("vgg11_bn", "vgg19_bn"),
    ("mobilenetv2_x0_5", "mobilenetv2_x1_4"),
    ("shufflenetv2_x0_5", "shufflenetv2_x2_0"),
    ("repvgg_a0", "repvgg_a2"),
]


def predictions(n, classes):
    random = np.random.default_rng(0)
    logits = np.float32(3 * random.normal(size=(n, classes)))
    return 2 * logits, np.int32((logits + random.gumbel(size=logits.shape)).argmax(1))


def scipy_temperature(logits, labels):
    own = logits[np.arange(len(labels)), labels].mean(dtype=float)

    def loss(log_temperature):
        factor = float(np.exp(-log_temperature))
        return logsumexp(factor * logits, 1).mean(dtype=float) - factor * own

    return np.exp(minimize_scalar(loss, bounds=(-np.log(100), np.log(100))).x)


def temperatures():
    row = table("fit_temperature", "logits", "ms", "SciPy, ms", "times faster", "first call, s")
    for shape in (500, 10), (5000, 100), (20_000, 1000):
        arrays = predictions(*shape)
        first = seconds(rj.fit_temperature, *arrays)
        fits = {"ours": rj.fit_temperature, "peer": scipy_temperature}
        ours, peer = side_by_side(
            {k: lambda f=f, x=arrays: f(*x) for k, f in fits.items()}
        ).values()
        row("{:,} × {:,}".format(*shape), 1e3 * ours, 1e3 * peer, peer / ours, first)


def report_on_the_talk():
    """Every run of the talk's preset, with random logits of the real sizes."""
    with tempfile.TemporaryDirectory() as name:
        root, sizes = Path(name), {"validation": 5000, "test": 10_000}
        for data, classes in ("cifar10", 10), ("cifar100", 100):
            arrays = {split: predictions(n, classes) for split, n in sizes.items()}
            for i, kind in enumerate(["logits", "labels"]):
                np.savez(root / f"{data}-{kind}.npz", **{k: x[i] for k, x in arrays.items()})
        metrics = {split: dict.fromkeys(rj.Metrics._fields, 0.5) for split in ("train", *sizes)}
        for path, config in rj.studies.preset("talk").runs().items():
            (folder := root / path).mkdir(parents=True)
            described = {"format": 1, "data": {"sha256": ""}, "architecture": ""}
            described["config"] = dataclasses.asdict(config)
            (folder / "config.json").write_text(json.dumps(described))
            (folder / "summary.json").write_text(json.dumps({"epochs": 0, "metrics": metrics}))
            (folder / "metrics.jsonl").touch()
            for kind in "logits", "labels":
                (folder / f"{kind}.npz").symlink_to(root / f"{config.data}-{kind}.npz")
        return seconds(lambda: len(rj.studies.write_report(root).outcomes)), peak_gigabytes()


def dry_run_scaling():
    """A family's largest model, as a dry run scales it from the smallest and as it is timed."""
    keep_freed_memory()
    dataset, ratios = DeviceData(cifar.blank("cifar10")), {}
    for pair in FAMILIES:
        (small, large), timer = ([RunConfig(model=name)] for name in pair), Timer()
        timer.seconds(small, dataset)
        ratios[pair[1]] = timer.seconds(large, dataset) / Timer().seconds(large, dataset)
    return ratios


if __name__ == "__main__":
    print_machine("scipy")
    table("A report on 722 runs", "seconds", "peak GB")(*in_new_process(report_on_the_talk))
    temperatures()
    ratios = in_new_process(dry_run_scaling)
    table("A dry run's scaled estimate over a timed one", *ratios)(*ratios.values())
