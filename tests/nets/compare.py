import numpy as np


def assert_matches(actual, expected, tolerance=1e-4):
    """Assert equality within ``tolerance`` times the largest absolute expected value."""
    assert actual.shape == expected.shape
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
