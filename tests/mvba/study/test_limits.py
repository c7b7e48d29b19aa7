import pytest

from mvba.study.limits import limits


@pytest.mark.parametrize(
    ("metric", "a", "b", "floors", "expected"),
    [
        ("fg_ari", 0.80, 0.90, [0.3], []),
        ("fg_ari", 0.96, 0.90, [0.3], ["ceiling"]),
        ("fg_ari", 0.90, 0.99, [0.3], []),
        ("fg_ari", 0.20, 0.31, [float("nan"), 0.3], ["floor"]),
        ("fg_ari", 0.20, 0.32, [0.3], []),
        ("fg_ari", 0.96, 0.96, [0.97], ["floor", "ceiling"]),
        ("psnr", 30, 31, [], []),
        ("paper_mse", 1.22, 1.20, [1.25], ["floor"]),
        ("paper_mse", 1.22, 0.33, [1.25], []),
        ("paper_mse", 0.001, 0.002, [1.25], []),
        ("conjunction_error", 0.001, 0.002, [], ["ceiling"]),
        ("conjunction_error", 0.001, 0.02, [], []),
    ],
)
def test_a_metric_is_flagged_only_where_it_lacks_room(metric, a, b, floors, expected):
    lower_is_better = metric in ("paper_mse", "conjunction_error")
    assert limits(metric, a, b, floors, lower_is_better, margin=5) == expected
