"""The ways to flash-attn and to torch's flash kernel. Both need a GPU, so plain torch takes their place here."""

import functools

import pytest
import torch
from transformers import modeling_flash_attention_utils

from logitless.compat.autograd import is_in_backward
from logitless.hf.context import local
from logitless.ops.layers.attention import AttentionOptions, flash
from logitless.ops.layers.attention.sequences import Sequences
from tests.hf.backbone.batches import SHARED_COMPUTED, assert_steps_aside, assert_unpadded, packed, twins
from tests.ops.attention_reference import reference


@pytest.fixture
def models(monkeypatch):
    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size=(-1, -1), softcap=None, **_):
        calls.append(len(q))
        rows = Sequences(cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist(), None, q.device)
        return reference(q, k, v, rows, AttentionOptions(softmax_scale, window_size[0] + 1, softcap))

    def dense(q, k, v, **options):
        edges = torch.arange(len(q) + 1) * q.shape[1]
        return varlen(*(each.flatten(0, 1) for each in (q, k, v)), edges, edges, **options).view_as(q)

    def load(*_, **__):
        is_paged = "process_paged_kwargs_fn" in utils._flash_attention_forward.__code__.co_varnames
        return functions, (options, None) if is_paged else options

    def options(softmax_scale, sliding_window, softcap, **_):
        return {"softmax_scale": softmax_scale, "window_size": ((sliding_window or 0) - 1, 0), "softcap": softcap}

    def choose_flash(model):
        model.config._attn_implementation_internal = "flash_attention_2"

    calls, utils = [], modeling_flash_attention_utils
    functions = dense, varlen, None, utils._pad_input, utils._unpad_input
    monkeypatch.setattr(utils, "lazy_import_flash_attention", load)
    return *twins(choose_flash, "gemma2", sliding_window=8, attn_logit_softcapping=0.5), calls


def test_the_user_s_kernel_gets_the_flat_row_with_its_window_and_soft_cap(models):
    *models, calls = models
    assert_unpadded(*models)
    assert calls[-2:] == [SHARED_COMPUTED] * 2


def test_packed_rows_are_parted_where_flash_attention_parts_them(models):
    *models, _ = models
    assert_unpadded(*models, packed("abcde abcx fg"), 8)
    assert_steps_aside(*models, "only in a single row", packed("abc de", "abc de"))


@pytest.fixture
def install_kernel(monkeypatch):
    def install(fault):
        def kernel(query, key, value, query_edges, key_edges, *longest, **options):
            real(*(each.to("meta") for each in (query, key, value, query_edges, key_edges)), *longest, **options)
            calls.append(len(query))
            rows = Sequences(query_edges.diff().tolist(), key_edges.diff().tolist(), None, query.device)
            left = options["window_size_left"]
            settings = AttentionOptions(options["scale"], None if left is None else left + 1 + (fault == "window"))
            key = key * 2 - key.detach() if fault == "gradient" else key
            return [reference(query, key, value[:0] if fault == "error" else value, rows, settings)]

        calls, real = [], flash.flash_varlen
        monkeypatch.setattr(flash, "flash_varlen", kernel)
        # The probe of the model runs in another thread, and has no kernel in any case.
        monkeypatch.setattr(flash, "_has_flash", lambda *_: local.call is not None or is_in_backward())
        monkeypatch.setattr(flash, "failure", functools.cache(flash.failure.__wrapped__))
        return calls

    return install


def test_a_kernel_that_passes_its_check_is_used_also_under_checkpointing(install_kernel):
    calls = install_kernel(None)
    models = twins(lambda model: model.gradient_checkpointing_enable(), "mistral", sliding_window=8)
    assert_unpadded(*models)
    assert calls == [150] * 4 + [SHARED_COMPUTED] * 4 and not models[2].notes


@pytest.mark.parametrize(("fault", "reason"), [("window", "differs"), ("gradient", "differs"), ("error", "raised")])
def test_a_kernel_that_fails_its_check_is_left_out_and_reported(install_kernel, fault, reason):
    calls, models = install_kernel(fault), twins(family="mistral", sliding_window=8)
    with pytest.warns(UserWarning, match=f"flash kernel {reason}"):
        assert_unpadded(*models)
    assert SHARED_COMPUTED not in calls and f"flash kernel {reason}" in str(models[2])
