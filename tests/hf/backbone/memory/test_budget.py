import pytest

from logitless.hf.backbone.memory.budget import GIB, parse_budget


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (None, None),
        (" Auto", "auto"),
        ("22GiB", 22 * GIB),
        ("22 gib", 22 * GIB),
        ("22G", 22 * GIB),
        ("23.5GB", 23_500_000_000),
        ("512MiB", GIB // 2),
        (str(GIB), GIB),
        (GIB, GIB),
        (22.5 * GIB, 45 * GIB // 2),
    ],
)
def test_a_budget_is_read_as_it_is_typed(written, meant):
    assert parse_budget(written) == meant


@pytest.mark.parametrize(
    "written", [True, [GIB], "", "GiB", "22 gigs", "1,5GiB", -GIB, 0, float("inf"), float("nan"), 24]
)
def test_a_bad_budget_is_named(written):
    with pytest.raises((TypeError, ValueError)) as caught:
        parse_budget(written)
    assert repr(written) in str(caught.value)
    assert ('write "24GiB"' in str(caught.value)) == (written == 24)
