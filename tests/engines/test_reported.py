"""Each reported failure: the patch trains as stock, and the habit that caused the report still fails here."""

import dataclasses

import pytest

from tests.engines import cases, launch, reported


def test_a_untied_head_under_zero3_with_zero_init_and_bf16(request, tmp_path):
    loop, case = reported.untied_head_under_zero3("cpu")
    launch.check(request, loop, case)
    reported.assert_fails(tmp_path, loop, case, "outside", r"(?s)in backward.*size mismatch.*\(0\)")
    # As in the report, a head that is tied to the embedding hides the fault.
    tied = dataclasses.replace(case, config=cases.TIED.config)
    want, got = launch.run([(loop, tied, "stock"), (loop, tied, "outside")], tmp_path / "tied")
    assert got[0]["losses"] == pytest.approx(want[0]["losses"], rel=launch.TOLERANCES["bf16"][0])


def test_b_bf16_autocast_over_fp32_weights(request, tmp_path):
    setup = reported.autocast_over_fp32_weights("cpu")
    launch.check(request, *setup)
    reported.assert_fails(tmp_path, *setup, "outside", "same dtype")


@pytest.mark.parametrize(("use_orig_params", "words"), [(False, "storage of size 0"), (True, "size mismatch")])
def test_c_fsdp_with_lora_and_a_saved_head(request, tmp_path, use_orig_params, words):
    setup = reported.saved_head_under_fsdp("cpu", use_orig_params)
    launch.check(request, *setup)
    reported.assert_fails(tmp_path, *setup, "outside", words)


def test_d_evaluation_under_ulysses_with_only_shift_labels(request, tmp_path):
    setup = reported.evaluation_under_ulysses("cpu")
    launch.check(request, *setup)
    reported.assert_fails(tmp_path, *setup, "no shift_labels", "returned loss=None")
