import io
import pickle
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ratejax as rj
from ratejax.analysis import bands, loss_files
from ratejax.evaluation.candidates import read_candidates

LOSSES = np.arange(60) % 7


def read(*paths, arrays=(), train=(), paired=False):
    return read_candidates(paths, arrays, train, "test", paired)


def content(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["u1", ">i2", "i8", "f2", "<f4", ">f4", ">f8", np.longdouble])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1)])
def test_any_dtype_byte_order_and_vector_shape(tmp_path, kind, shape):
    np.save(tmp_path / "a.npy", array := np.asfortranarray(LOSSES.astype(kind).reshape(shape)))
    np.savez_compressed(tmp_path / "b.npz", array)
    models, _ = read(tmp_path / "a.npy", tmp_path / "b.npz")
    assert list(models) == ["a", "b"]
    for model in models.values():
        assert_array_equal(model.held_out.losses, np.float32(LOSSES), strict=True)
        assert model.held_out[1:] == (60, LOSSES.mean(), LOSSES.var(), 0)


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
        ("looks like logits", content(np.save, np.ones((9, 10)))),
        ("not losses", content(np.savez, losses=LOSSES, y_test=LOSSES)),
        ("single number", content(np.save, 0.3)),
        ("not real numbers", content(np.save, ["a", "b"])),
        ("Subtract a constant", content(np.save, 1e9 + LOSSES)),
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
    np.savez(path := tmp_path / "all.npz", **{name: [i, i] for i, name in enumerate(names)})
    models, owners = read(path)
    assert training_means(models) == {"a": 1, "b_test_losses": 3, "constrained": None, "fit": None}
    assert owners["train_x"] == []
    models, _ = read(path, train=["constrained=fit", "a=train_x"])
    assert training_means(models) == {"a": 6, "b_test_losses": 3, "constrained": 5}
    assert training_means(read(path, arrays=["a", "fit"], train=["fit"])[0]) == {"a": 5}
    with pytest.raises(ValueError, match="Add held-out losses"):
        read(path, arrays=["a_train"])
    with pytest.raises(ValueError, match="names 'typo'"):
        read(path, train=["typo"])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["adv_train", "baseline"], {"baseline": None}),
        (["train", "baseline"], {"baseline": 0}),
        (["trainLoss", "testLoss"], {"testLoss": 0}),
        (["trainloss2", "testloss1", "testloss2"], {"testloss1": None, "testloss2": 0}),
        (["train", "val", "test"], {"test": 0}),
    ],
)
def test_names_as_people_give_them(tmp_path, names, expected):
    np.savez(path := tmp_path / "all.npz", **{name: [i, i] for i, name in enumerate(names)})
    assert training_means(read(path)[0]) == expected


def test_files_of_one_name_stay_apart(tmp_path):
    for i, folder in enumerate("ab"):
        (tmp_path / folder).mkdir()
        np.savez(tmp_path / folder / "losses.npz", test=np.ones(3 + i), train=[i, i])
    paths = [tmp_path / folder / "losses.npz" for folder in "aba"]
    assert training_means(read(*paths)[0]) == {"a/losses/test": 0, "b/losses/test": 1}
    with pytest.raises(ValueError, match="one size"):
        read(*paths, paired=True)


@pytest.mark.optimized
def test_a_long_sorted_file_becomes_sketches_of_random_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_files, "_CHUNK", 2**18)
    losses = np.sort(np.float32(np.random.default_rng(0).exponential(size=2**18 + 1001)))
    np.save(tmp_path / "long.npy", losses)
    found = loss_files.load(tmp_path / "long.npy", None)
    assert_allclose(found[1:], [len(losses), losses.mean(), losses.var(), losses[0]], 1e-5)
    points, _, weights = np.float64(found.losses)
    assert weights.sum() == pytest.approx(len(losses))
    assert_allclose(
        rj.inverse_rate(bands.pooled(found.losses), 0.5), rj.inverse_rate(losses, 0.5), 1e-4
    )
    group_means = np.sum(points * weights, axis=1) / weights.sum(axis=1)
    assert_allclose(group_means.std(), np.sqrt(128 / len(losses)), 0.2)
