"""Write 0.2.0.tar.gz: PYTHONPATH=CHECKOUT_OF_0.2.0:tests python tests/stored/write.py

It holds folders as that release left them, and in `unbroken.npz` the test logits that it gives
each run when nothing interrupts it.
"""

import contextlib
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tiny

import ratejax as rj
from ratejax.studies import Sweep, run_sweep
from ratejax.training import RunConfig, train, trainer


def train_all(out):
    for name, settings in tiny.RUNS.items():
        with contextlib.suppress(KeyboardInterrupt):
            train(RunConfig(**settings), Path(out, name), model=tiny.Tiny())
    with contextlib.suppress(KeyboardInterrupt):
        run_sweep(Sweep(**tiny.SWEEP), Path(out, "sweep"))


def record_then_stop(self, line, record=trainer.Trainer._record):
    if self.config.model == "lenet":  # its checkpoint would be most of the archive
        raise KeyboardInterrupt
    record(self, line)
    if line["epoch"] == 2 and self.config.objective != "mean":
        raise KeyboardInterrupt


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("0.2.0.tar.gz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tiny.save_data()
        train_all("unbroken")
        trainer.Trainer._record, trainer._WORK_PER_SAVE = record_then_stop, 1e9
        train_all("stored")
        logits = {
            x.parent.relative_to("unbroken").as_posix(): rj.read_run(x.parent).logits["test"]
            for x in Path("unbroken").rglob("summary.json")
        }
        np.savez("stored/unbroken.npz", **logits)
        with tarfile.open(archive, "w:gz") as file:
            file.add("stored", ".", filter=anonymous)
