import hashlib
import http.server
import sys
import tarfile
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from sklearn.datasets import load_diabetes

from ratejax import data
from ratejax.data import cifar, memory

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
        ({"y_test": None, "x_test": None, "test_data": IMAGES}, "y_test="),
        ({"y_test": None, "x_test": None, "x_eval": IMAGES}, "y_test="),
        ({"x_train": 0 * IMAGES[:20], "x_test": 0 * IMAGES[20:]}, "every value"),
        ({"x_train": 1.7e9 + np.arange(20.0)[:, None]}, "too little in column 0"),
        ({"x_valid": IMAGES}, "one validation pair"),
        ({"x_train": IMAGES[:20] / 255, "x_test": IMAGES[20:] * 1.0}, "Scale them alike"),
        ({"y_test": ["cat"] * 4}, "Number the classes"),
        ({"x_test": IMAGES[20:] * 1.0}, "Save them alike"),
        ({"x_test": IMAGES[20:] * np.nan}, "NaN"),
        ({"x_train": IMAGES[:20].transpose(0, 3, 1, 2)}, "channels first"),
        ({"x_train": np.ones((20, 4, 8, 8))}, "channels first"),
        ({"x_train": np.ones((20, 3, 32, 64))}, "channels first"),
        ({"x_train": np.ones((20, 13, 8, 8))}, "channels first"),
        ({"y_train": LABELS[:20] + 1}, "test labels run from 0 to 3, and the train labels from 1"),
        ({"y_train": LABELS[:20].clip(0, 2)}, "label 3, of example 3, is absent from the train"),
        ({"y_train": np.ones(20)}, "are all 1"),
        ({"y_train": LABELS[:20] + 3}, "regression"),
        ({"y_train": np.arange(20) * 3 // 2}, "regression"),
        ({"y_train": np.eye(10)[LABELS[:20]] + np.eye(10)[0]}, "multi-label"),
        ({"x_test": IMAGES[20:] / 255}, "reach 1, the train values 255. Scale them alike"),
        ({"x_test": np.uint8(IMAGES[20:] / 256)}, "reach 0, the train values 255"),
        ({"x_train": IMAGES[:20] / 16, "x_test": IMAGES[20:] / 255}, "Scale them alike"),
        ({"groups_test": [0, 1, 2]}, "each of the 4 examples one id"),
        ({"groups_test": [0, 1, 2, 0.5]}, "one id"),
    ],
)
def test_bad_npz(tmp_path, changes, message):
    with pytest.raises(ValueError, match=rf"mine\.npz.*{message}"):
        data.load(saved(tmp_path, **changes))


def test_what_is_ambiguous_can_be_said(tmp_path):
    first = {
        "x_train": IMAGES[:20].transpose(0, 3, 1, 2),
        "x_test": IMAGES[20:].transpose(0, 3, 1, 2),
    }
    assert_ours(data.load(saved(tmp_path, **first, channel_axis=1)))
    assert data.load(saved(tmp_path, **first, channel_axis=-1)).image_shape == (3, 32, 32)
    assert data.load(saved(tmp_path, y_train=LABELS[:20] + 1, num_classes=11)).num_classes == 11


def test_a_real_regression_is_refused():
    with pytest.raises(ValueError, match="regression"):
        data.from_arrays(load_diabetes(return_X_y=True))


@pytest.mark.parametrize(
    ("shape", "augmentation"),
    [
        ((30,), "none"),
        ((1, 30), "none"),
        ((30, 1), "none"),
        ((1, 1, 30), "none"),
        ((5, 6), "crop-flip"),
    ],
)
def test_only_pictures_are_augmented_by_default(shape, augmentation, tmp_path):
    x = RNG.normal(size=(24, *shape))
    assert data.load(saved(tmp_path, x_train=x[:20], x_test=x[20:])).augmentation == augmentation
    assert data.from_arrays((x, LABELS), num_classes=10).augmentation == "none"


def test_groups_follow_their_examples_into_a_seeded_test_share():
    ids = np.arange(100)
    arrays = np.c_[ids, ids + 100], ids % 2, ids
    found = data.load(data.from_arrays(arrays), validation=10, subset=30)
    assert {k: len(x) for k, x in found.groups.items()} == {
        "train": 30,
        "test": 20,
        "validation": 10,
    }
    assert len(set(np.concatenate([*found.groups.values()]))) == 60
    for name, (rows, labels) in found.splits.items():
        assert_array_equal(rows[:, 0], found.groups[name])
        assert labels.mean() == 0.5
    hashes = [
        data.from_arrays(x, seed=seed).description()
        for x, seed in [(arrays, 0), (arrays, 0), (arrays, 1), (arrays[:2], 0)]
    ]
    assert [hashes[0] == x for x in hashes[1:]] == [True, False, False]
    with pytest.raises(ValueError, match="its own test split"):
        data.load(found, test_share=0.1)
    with pytest.raises(TypeError, match="from_arrays"):
        data.load(arrays)


def write_images(folder, indices):
    for i in indices:
        (below := folder / f"class {LABELS[i]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[i]).save(below / f"{i:02}.PNG", "png")


def test_a_folder_with_a_subfolder_for_each_class(tmp_path):
    write_images(tmp_path / "train", range(20))
    write_images(tmp_path / "Test", range(20, 24))
    for junk in "class 0/._00.png", "class 0/notes.txt", ".ipynb_checkpoints/x.png":
        (path := tmp_path / "train" / junk).parent.mkdir(exist_ok=True)
        path.write_text("not an image")
    found = data.load(tmp_path)
    assert_array_equal(found.splits["train"].images, IMAGES[np.argsort(LABELS[:20], stable=True)])
    assert_array_equal(found.splits["test"].labels, LABELS[20:])
    (tmp_path / "train/class 9").rename(tmp_path / "train/train")
    assert [len(x.labels) for x in data.load(tmp_path / "train").splits.values()] == [16, 4]

    Image.fromarray(IMAGES[0, :9, :, 0]).save(odd := tmp_path / "Test/class 0/grey.jpg")
    with pytest.raises(ValueError, match=r"vary in size.*grey\.jpg"):
        data.load(tmp_path)
    assert data.load(tmp_path, image_size=8).image_shape == (8, 8, 3)
    odd.write_bytes(odd.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"Cannot read the image.*grey\.jpg"):
        data.load(tmp_path, image_size=8)
    odd.parent.rename(tmp_path / "Test/cats")
    with pytest.raises(ValueError, match="class cats has no training images"):
        data.load(tmp_path)


@pytest.mark.parametrize("names", [("seg_train", "seg_test"), ("train", "eval")])
def test_splits_under_other_names_are_neither_classes_nor_ignored(tmp_path, names):
    for name in names:
        write_images(tmp_path / name, range(20))
    with pytest.raises(ValueError, match=f"{names[1]}.*seem to be splits"):
        data.load(tmp_path)


def test_turned_and_16_bit_images_are_read_as_they_are_shown(tmp_path):
    grey, exif = IMAGES[0, :6, :8, 0], Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(np.rot90(grey)).save(tmp_path / name / "turned.png", exif=exif)
        Image.fromarray(np.rot90(grey)).save(tmp_path / name / "turned.tif", exif=exif)
        Image.fromarray(np.uint16(grey) * 257).save(tmp_path / name / "deep.png")
    for images, _ in data.load(tmp_path).splits.values():
        assert_array_equal(images[..., 0], [grey] * len(images))


@pytest.mark.parametrize(
    ("listing", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/elsewhere", "memory/memory.limit_in_bytes")],
)
def test_a_container_s_memory_limit_counts(listing, file, tmp_path, monkeypatch):
    files = {"proc/self/cgroup": listing, "sys/fs/cgroup/job/step/memory.max": "max"}
    for name, text in (files | {f"sys/fs/cgroup/{file}": "1000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    with pytest.raises(ValueError, match=r"0\.0 GB is free"):
        data.load(saved(tmp_path))


def test_truncated_missing_and_oversized_npz(tmp_path, monkeypatch):
    path = saved(tmp_path)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=1e5))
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
            return ((i, {"image": self.picture(i), "label": LABELS[i]}) for i in indices)

        def picture(self, i):
            image = Image.fromarray(IMAGES[i])
            return image.convert("RGBA") if i == 1 else image

    class PaletteImages(ToyImages):
        def picture(self, i):
            return Image.fromarray(IMAGES[i]).quantize()

        def _split_generators(self, _):
            return {"train": self._generate_examples(range(20))}

    class ArrayImages(ToyImages):
        def picture(self, i):
            return IMAGES[i]  # TFDS encodes an array with TensorFlow

    palette = np.concatenate([x.images for x in data.load("palette_images").splits.values()])
    shown = (np.asarray(Image.fromarray(x).quantize().convert("RGB")) for x in IMAGES[:20])
    assert {x.tobytes() for x in palette} == {x.tobytes() for x in shown}
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ValueError, match=r"needs TensorFlow.*to prepare array_images.*tensorflow"):
        data.load("array_images")
    monkeypatch.delitem(sys.modules, "tensorflow")
    (info,) = tmp_path.glob("palette_images/*/dataset_info.json")
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    for source in "palette_images", info.parent:
        with pytest.raises(ValueError, match="stored as TFRecord"):
            data.load(source)

    assert_ours(data.load("toy_images"))
    assert_ours(data.load(tmp_path / "toy_images"))
    assert data.load(tmp_path / "toy_images/1.0.0", image_size=8).image_shape == (8, 8, 3)
    (shard,) = tmp_path.glob("toy_images/*/*train*")
    shard.write_bytes(shard.read_bytes()[:20_000])
    with pytest.raises(ValueError, match="truncated"):
        data.load(tmp_path / "toy_images")
