"""accelerate's offload hooks and a 4-bit base, as far as they run on CPU."""

import pytest

import logitless
from logitless.hf import FallbackWarning
from tests.engines import cases, launch, placement
from tests.hf import tiny


@pytest.mark.parametrize("patch_first", [True, False])
def test_an_offloaded_head(request, tmp_path, patch_first):
    launch.label(request, "device_map, head offloaded", f"patched {'before' if patch_first else 'after'} it", "cpu")
    placement.check_offloaded_head(tmp_path, "cpu", patch_first, "torch")


@pytest.mark.parametrize("case", [cases.LORA, cases.LORA_ON_HEAD, cases.SAVED], ids=["lora", "on head", "saved"])
def test_a_4_bit_base(request, tmp_path, case):
    launch.label(request, "bitsandbytes 4-bit base", case.name.partition(",")[0], "cpu")
    placement.check_four_bit(tmp_path, "cpu", case, "torch")


def test_a_4_bit_head_stays_stock(tmp_path):
    stock, patched = (
        placement.four_bit(tmp_path, "cpu", cases.LORA, llm_int8_skip_modules=["o_proj"]) for _ in range(2)
    )
    with pytest.warns(FallbackWarning, match="Linear4bit"):
        assert not logitless.patch(patched).fused
    tiny.assert_same_step(stock, patched, fused=False)
