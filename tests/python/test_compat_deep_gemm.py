"""DeepGEMM's indexer functions."""

import inspect

import pytest
import torch

from attentile.compat import deep_gemm
from harness import assert_same, lengths
from indexing import causal, paged, unpaged


def unpaged_arguments(case):
    k_scale, starts, ends = case.options.values()
    return (case.k, k_scale), case.weights, starts, ends


def paged_arguments(case, context_lens):
    metadata = deep_gemm.get_paged_mqa_logits_metadata(context_lens, 64, deep_gemm.get_num_sms())
    assert metadata.shape == (deep_gemm.get_num_sms() + 1, 2) and metadata.dtype == torch.int32
    weights = case.weights.flatten(0, 1)
    return case.k[:, :, None], weights, context_lens, case.options["page_table"], metadata, 150


def assert_same_inside(actual, expected):
    assert_same(actual.masked_fill(expected.isneginf(), -torch.inf), expected)


def test_logits():
    case = unpaged(causal(5, 70, first=9), 83)
    actual = deep_gemm.fp8_mqa_logits(case.q, *unpaged_arguments(case))
    assert_same(actual, case.expected_logits(83))
    assert actual.stride() == (256, 1)


def test_a_range_stops_at_the_last_key():
    case = unpaged([(3, 40), (0, 40), (50, 40)], 40)
    case.options["ends"] = lengths([41, 2**31 - 1, 60])
    assert_same(
        deep_gemm.fp8_mqa_logits(case.q, *unpaged_arguments(case)), case.expected_logits(40)
    )


def test_logits_from_each_start():
    case = unpaged(causal(5, 70, first=9), 83)
    actual = deep_gemm.fp8_mqa_logits(case.q, *unpaged_arguments(case), False, 70)
    assert_same_inside(actual, case.expected_logits(70, from_start=True))


@pytest.mark.parametrize("context_lens", [[140, 9], [[139, 140], [8, 9]]])
@pytest.mark.parametrize("clean", [False, True])
def test_paged_logits(context_lens, clean):
    case = paged([140, 9], tokens=2)
    arguments = paged_arguments(case, lengths(context_lens))
    actual = deep_gemm.fp8_paged_mqa_logits(case.q, *arguments, clean)
    (assert_same if clean else assert_same_inside)(actual, case.expected_logits(150).flatten(0, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_functions_that_also_take_fp4(dtype):
    case = unpaged(causal(3, 40), 40, heads=32)
    actual = deep_gemm.fp8_fp4_mqa_logits(
        (case.q, None), *unpaged_arguments(case), logits_dtype=dtype
    )
    assert_same(actual, case.expected_logits(40).to(dtype))
    case = paged([140, 9])
    arguments = paged_arguments(case, lengths([[140], [9]]))
    actual = deep_gemm.fp8_fp4_paged_mqa_logits((case.q, None), *arguments, logits_dtype=dtype)
    assert_same_inside(actual, case.expected_logits(150).flatten(0, 1).to(dtype))


def test_refusals():
    case = paged([9])
    arguments = paged_arguments(case, lengths([[9]]))
    with pytest.raises(NotImplementedError, match="FP4"):
        deep_gemm.fp8_fp4_paged_mqa_logits((case.q, case.weights), *arguments)
    with pytest.raises(NotImplementedError, match="indices"):
        deep_gemm.fp8_paged_mqa_logits(case.q, *arguments, indices=lengths([0]))
    with pytest.raises(TypeError, match="pair"):
        deep_gemm.fp8_fp4_paged_mqa_logits(case.q, *arguments)
    with pytest.raises(ValueError, match="weights has shape"):
        deep_gemm.fp8_paged_mqa_logits(case.q, arguments[0], case.weights, *arguments[2:])


UNPAGED = "q kv weights cu_seq_len_k_start cu_seq_len_k_end clean_logits=True max_seqlen_k=0"
PAGED = (
    "q kv_cache weights context_lens block_table schedule_meta max_context_len clean_logits=False"
)
SIGNATURES = {
    "fp8_mqa_logits": UNPAGED,
    "fp8_fp4_mqa_logits": f"{UNPAGED} logits_dtype=torch.float32",
    "get_paged_mqa_logits_metadata": "context_lens block_kv num_sms indices=None",
    "fp8_paged_mqa_logits": f"{PAGED} indices=None",
    "fp8_fp4_paged_mqa_logits": f"{PAGED} logits_dtype=torch.float32 indices=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(deep_gemm, name)).parameters.values()
    assert " ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]
