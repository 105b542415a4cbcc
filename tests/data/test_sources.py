import hashlib
import http.server
import tarfile
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from ratejax import data
from ratejax.data import cifar, dataset

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(256, size=(24, 32, 32, 3), dtype=np.uint8), np.arange(24) % 10


def records(part, label_bytes=1):
    labels = np.c_[np.full((len(LABELS[part]), label_bytes - 1), 7), LABELS[part]]
    planes = IMAGES[part].transpose(0, 3, 1, 2).reshape(len(labels), -1)
    return np.c_[labels, planes].astype(np.uint8).tobytes()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for i, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        (folder / f"{name}.bin").write_bytes(records(slice(4 * i, 4 * i + 4)))
    return folder


@pytest.fixture
def archive(folder):
    with tarfile.open(path := folder.with_name("cifar.tar.gz"), "w:gz") as file:
        file.add(folder, folder.name)
    return path


def assert_ours(found, num_classes=10):
    assert found.num_classes == num_classes
    for split, part in ("train", slice(20)), ("test", slice(20, None)):
        assert_array_equal(found.splits[split].images, IMAGES[part])
        assert_array_equal(found.splits[split].labels, LABELS[part])


def test_cifar10_archive_folder_and_parent(archive, folder):
    for source in archive, folder, folder.parent:
        assert_ours(data.load(source))


def test_cifar100_takes_the_fine_label(tmp_path):
    (tmp_path / "train.bin").write_bytes(records(slice(20), 2))
    (tmp_path / "test.bin").write_bytes(records(slice(20, None), 2))
    assert_ours(data.load(tmp_path), 100)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-1], "truncated"),
        (lambda x: x[:3073], "truncated"),
        (lambda x: b"\x0a" + x[1:], "label 10.*out of range"),
    ],
)
def test_damaged_cifar_file(folder, damage, message):
    (path := folder / "data_batch_3.bin").write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        data.load(folder)


@pytest.mark.parametrize("kept", [0, 5000, -5])
def test_truncated_archive(archive, kept):
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated"):
        data.load(archive)


def test_download_is_checked_and_done_once(archive, tmp_path, monkeypatch):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path / "cache")

    def publish(name, sha256):
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        monkeypatch.setitem(
            cifar.VERSIONS, "cifar10", cifar.VERSIONS["cifar10"]._replace(url=url, sha256=sha256)
        )

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        publish(archive.name, "0" * 64)
        with pytest.raises(OSError, match=r"Could not download cifar10.*SHA256"):
            data.load("cifar10")
        publish(archive.name, hashlib.sha256(archive.read_bytes()).hexdigest())
        assert_ours(data.load("cifar10"))
        server.shutdown()
    assert_ours(data.load("cifar10"))
    publish("uncached.tar.gz", "0" * 64)
    with pytest.raises(OSError, match="on a machine with a network"):
        data.load("cifar10")


def saved(tmp_path, **changes):
    arrays = {
        "x_train": IMAGES[:20],
        "y_train": LABELS[:20],
        "x_test": IMAGES[20:],
        "y_test": LABELS[20:],
    }
    np.savez(
        path := tmp_path / "mine.npz",
        **{k: v for k, v in (arrays | changes).items() if v is not None},
    )
    return path


@pytest.mark.parametrize("kind", ["u1", "<f4", ">f8", "i8"])
def test_npz_as_people_save_it(tmp_path, kind):
    changes = {
        "x_train": np.asfortranarray(IMAGES[:20].astype(kind)),
        "x_test": IMAGES[20:].astype(kind),
    }
    assert_ours(data.load(saved(tmp_path, y_train=LABELS[:20, None].astype(kind), **changes)))


def test_npz_without_a_channel_axis(tmp_path):
    path = saved(tmp_path, x_train=IMAGES[:20, ..., 0], x_test=IMAGES[20:, ..., 0])
    assert_array_equal(data.load(path).splits["test"].images, IMAGES[20:, ..., :1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": [0, 1, 2, 10]}, "label 10, of example 3"),
        ({"y_test": [0, -1, 2, 3]}, "label -1, of example 1"),
        ({"y_test": [0, 0.5, 2, 3]}, "label 0.5"),
        ({"y_train": np.r_[LABELS[:19], 255]}, "label 255"),
        ({"y_test": np.eye(10)[:4]}, "one-hot"),
        ({"y_test": np.array([{}] * 4)}, "pickled"),
        ({"y_test": None, "x_test": None}, "y_test="),
        ({"x_valid": IMAGES}, "one validation pair"),
        ({"x_train": IMAGES[:20] / 255, "x_test": IMAGES[20:] * 1.0}, "Scale them alike"),
        ({"y_test": ["cat"] * 4}, "Number the classes"),
        ({"x_test": IMAGES[20:] / 255}, "Save them alike"),
        ({"x_test": IMAGES[20:] * np.nan}, "NaN"),
        ({"x_train": IMAGES[:20].transpose(0, 3, 1, 2)}, "channels first"),
    ],
)
def test_bad_npz(tmp_path, changes, message):
    with pytest.raises(ValueError, match=rf"mine\.npz.*{message}"):
        data.load(saved(tmp_path, **changes))


def test_truncated_missing_and_oversized_npz(tmp_path, monkeypatch):
    path = saved(tmp_path)
    monkeypatch.setattr(dataset.psutil, "virtual_memory", lambda: SimpleNamespace(available=1e5))
    with pytest.raises(ValueError, match="GB is free"):
        data.load(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        data.load(path)
    with pytest.raises(FileNotFoundError, match="no file"):
        data.load(tmp_path / "other.npz")


@pytest.mark.filterwarnings("ignore")
def test_tfds_by_name_and_by_folder(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)

    class ToyImages(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        code_path = tmp_path / "toy_images.py"

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(32, 32, 3)),
                "label": tfds.features.ClassLabel(num_classes=10),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(range(20)),
                "test": self._generate_examples(range(20, 24)),
            }

        def _generate_examples(self, indices):
            return ((i, {"image": Image.fromarray(IMAGES[i]), "label": LABELS[i]}) for i in indices)

    assert_ours(data.load("toy_images"))
    assert_ours(data.load(tmp_path / "toy_images"))
    assert data.load(tmp_path / "toy_images/1.0.0", image_size=8).image_shape == (8, 8, 3)
    (shard,) = tmp_path.glob("toy_images/*/*train*")
    shard.write_bytes(shard.read_bytes()[:20_000])
    with pytest.raises(ValueError, match="truncated"):
        data.load(tmp_path / "toy_images")
