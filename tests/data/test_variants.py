import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ratejax import data

PLAIN = data.load("digits")
TRAIN = PLAIN.splits["train"]


def rows(split):
    return {x.tobytes(): y for x, y in zip(*split, strict=True)}


def test_validation_and_subset_are_stratified_and_disjoint():
    splits = data.load("digits", validation=0.2, subset=300).splits
    train, held = rows(splits["train"]), rows(splits["validation"])
    assert (len(train), len(held), len(train | held)) == (300, 200, 500)
    assert (train | held).items() <= rows(TRAIN).items()
    assert_allclose(
        np.bincount(splits["validation"].labels), 0.2 * np.bincount(TRAIN.labels), atol=1
    )
    assert np.ptp(np.bincount(splits["train"].labels)) <= 3
    assert rows(data.load("digits", validation=200, seed=1).splits["validation"]) != held


def test_random_labels_spare_held_out_examples():
    found = data.load("digits", validation=100, random_labels=True).splits
    true = data.load("digits", validation=100).splits
    assert 0.05 < np.mean(found["train"].labels == true["train"].labels) < 0.15
    for name in "validation", "test":
        assert_array_equal(found[name].labels, true[name].labels)


def test_one_permutation_moves_the_pixels_of_all_splits():
    def pixels(dataset):
        return (
            np.concatenate([x.images for x in dataset.splits.values()]).reshape(-1, 64).T.tolist()
        )

    moved, plain = pixels(data.load("digits", permute_pixels=True)), pixels(PLAIN)
    assert moved != plain
    assert sorted(moved) == sorted(plain)


@pytest.mark.parametrize(
    "options", [{"subset": 1001}, {"validation": 1000}, {"validation": 1}, {"image_size": 4}]
)
def test_impossible_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        data.load("digits", **options)


def test_channel_statistics():
    images = np.float32(np.random.default_rng(0).normal([0, 1e3, 5], [1, 2, 0], (50, 4, 5, 3)))
    mean, deviation = data.Dataset({"train": data.Split(images, None)}, 2).channel_statistics()
    assert_allclose(mean, images.mean((0, 1, 2), np.float64), 1e-6)
    assert_allclose(deviation, [*images.std((0, 1, 2), np.float64)[:2], 1], 1e-6)


@pytest.mark.parametrize(("kind", "flips"), [("crop", [1]), ("crop-flip", [1, -1])])
def test_each_example_gets_one_of_the_padded_crops(kind, flips):
    image = np.random.default_rng(0).integers(1, 256, (32, 32, 1), np.uint8)
    padded = np.pad(image, ((4, 4), (4, 4), (0, 0)))
    crops = {
        padded[i : i + 32, j : j + 32][:, ::f].tobytes() for i, j in np.ndindex(9, 9) for f in flips
    }
    augment = jax.jit(data.augment, static_argnums=2)
    drawn = augment(jax.random.key(0), np.tile(image, (3000, 1, 1, 1)), kind)
    assert {x.tobytes() for x in np.asarray(drawn)} == crops
