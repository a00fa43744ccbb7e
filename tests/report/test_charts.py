import numpy as np

from rcnn_jax.report.charts import make_error_chart


def test_error_chart_stacks_cumulative_fractions_by_rank():
    chart = make_error_chart(np.array([0, 3, 0, 1]))
    assert chart.x_values.tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(chart.series["Loc"], [1, 1 / 2, 2 / 3, 1 / 2])
    np.testing.assert_allclose(chart.series["Oth"], [1, 1 / 2, 2 / 3, 3 / 4])
    np.testing.assert_allclose(chart.series["BG"], 1)
