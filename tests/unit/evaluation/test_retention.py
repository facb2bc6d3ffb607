import pytest

from kindof.evaluation.retention import ClassCheck, ForgettingError, ModelCheck, enforce_max_loss


def make_check(*old_classes):
    """Return a check of `old_classes`, each (object count, AP before, AP after), and of one new class."""
    rows = [ClassCheck(f"old {index}", False, *values) for index, values in enumerate(old_classes)]
    return ModelCheck("check", [*rows, ClassCheck("kite", True, 4, None, 30)])


@pytest.mark.parametrize(
    ("old_classes", "expected"),
    [
        ([], []),
        ([(50, 60, 55), (50, 40, 45)], []),
        ([(50, 60, 54), (50, 40, 45)], ["'old 0' lost 6.0"]),
        ([(9, 60, 54), (50, 40, 45)], []),
        ([(9, 60, 50), (9, 40, 38)], ["the old classes lost 6.0"]),
    ],
)
def test_loss_limit_applies_to_the_mean_and_to_classes_with_enough_objects(old_classes, expected):
    assert make_check(*old_classes).list_losses(5) == expected


def test_error_names_the_loss_and_holds_all_checks():
    checks = [make_check((50, 60, 60)), make_check((50, 60, 0), (50, 0, 60))]
    with pytest.raises(ForgettingError, match=r"'old 0' lost 60\.0 points") as error:
        enforce_max_loss(checks, 5)
    assert error.value.checks == checks
    enforce_max_loss(checks, 100)


def test_table_lists_means_and_the_largest_loss_first():
    assert [line.split() for line in str(make_check((50, 40, 45), (20, 60, 54))).splitlines()[1:]] == [
        ["old", "classes", "(2)", "70", "50.0", "49.5"],
        ["old", "1", "20", "60.0", "54.0"],
        ["old", "0", "50", "40.0", "45.0"],
        ["new", "classes", "(1)", "4", "-", "30.0"],
        ["kite", "4", "-", "30.0"],
    ]
