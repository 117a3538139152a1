"""The native loops that read and add to selected rows, against NumPy's indexing."""

import numpy as np
import pytest

from mpiad.execute.interpreter import selections

pytestmark = pytest.mark.sanitized


def assert_as_in_numpy(array, key, generator):
    part = selections.taken(array, key)
    np.testing.assert_array_equal(part, array[key], strict=True)
    terms, totals = generator.integers(-9, 9, part.shape).astype(float), array.copy()
    selections.add(totals, key, terms)
    np.add.at(array, key, terms)
    np.testing.assert_array_equal(totals, array)


@pytest.mark.parametrize("row", [(), (1,), (3, 2)])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99, 1])
def test_masks(row, share):
    generator = np.random.default_rng(0)
    for rows in (0, 1, 8, 13, 2048, 4101):
        array, mask = generator.integers(-9, 9, (rows, *row)) * 1.0, generator.random(rows) < share
        for key in (mask, mask[::-1], (7 * mask.view(np.uint8)).view(bool)):
            assert_as_in_numpy(array, key, generator)


@pytest.mark.parametrize("row", [(), (3, 2)])
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8"])
def test_indices(row, dtype):
    generator = np.random.default_rng(0)
    for rows, shape in ((1, 5), (128, 0), (128, (7, 3)), (9, 1003)):
        array = generator.integers(-9, 9, (rows, *row)) * 1.0
        assert_as_in_numpy(array, generator.integers(-rows, rows, shape).astype(dtype), generator)


@pytest.mark.parametrize("key", [[0, 3], [-4, 0], [0] * 999 + [3], [True, True, True]])
def test_a_key_that_does_not_fit_is_an_error(key):
    with pytest.raises(IndexError):
        selections.add(np.zeros(3), np.array(key), np.ones(2 if key[0] is True else len(key)))
