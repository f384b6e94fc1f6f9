"""DeepSeek-V4's attention as a PyTorch function: layouts, bad arguments and compilation."""

import pytest
import torch

from attentile import _v4_attention, v4
from attentile._reference.cache_formats import pack_v4
from attentile._reference.preparation import rotary_table
from harness import DEVICE, ON_CPU, assert_same, compiled, gpu_kernels_only, lengths, randn
from v4_inputs import picks, queries, run


def small():
    return {
        "q": queries("bf16", 2, 3, 4), "kv": queries("bf16", 2, 10), "ratio": 4,
        "compressed": queries("bf16", 2, 2), "indices": picks(2, 2, 3, 5), "sinks": randn(4),
        "rotary_table": rotary_table(10, DEVICE),
    }  # fmt: skip


def test_views_give_the_bits_of_plain_tensors():
    call = small()
    both = torch.cat([call["kv"], call["compressed"]], 1)[:, None].transpose(1, 2)
    views = {
        "q": call["q"].transpose(1, 2).contiguous().transpose(1, 2),
        "kv": both[:, :10],
        "compressed": both[:, 10:],
        "indices": call["indices"].long().mT.contiguous().mT,
        "rotary_table": call["rotary_table"].repeat(1, 2)[:, 64:],
        "seqlens_k": lengths([10], torch.int64).expand(2),
    }
    assert_same(run(**call | views), run(**call))


def test_a_workspace_must_be_large_enough():
    call = small() | {"num_splits": 2}
    size = v4.workspace_bytes(**call)
    workspace = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    assert_same(run(**call, workspace=workspace), run(**call))
    with pytest.raises(ValueError, match=f"needs {size} bytes"):
        run(**call, workspace=workspace[:-1])


BAD_ARGUMENTS = {
    "q has shape .* must be 512": lambda x: {"q": x["q"][..., :64]},
    "q has shape .* without cu_seqlens_q": lambda x: {"q": x["q"][0]},
    "kv has shape": lambda x: {"kv": x["kv"][:1]},
    "kv has dtype": lambda x: {"kv": x["kv"].half()},
    "kv has shape .* must be 584": lambda x: {"kv": x["kv"].to(torch.uint8)},
    "the format of kv": lambda x: {"kv": pack_v4(x["kv"])},
    "each page must be contiguous": lambda x: {
        "kv": pack_v4(x["kv"])[:, ::2],
        "compressed": pack_v4(x["compressed"]),
    },
    "compressed has 1 entries": lambda x: {"compressed": x["compressed"][:, :1]},
    "ratio is 0": lambda x: {"ratio": 0},
    "ratio was given without compressed": lambda x: {"compressed": None},
    "indices was given without compressed": lambda x: {"compressed": None, "ratio": 0},
    "indices has shape": lambda x: {"indices": x["indices"][:, :2]},
    "slots must be False": lambda x: {"indices": None, "slots": True},
    "compressed_page_table must be None": lambda x: {
        "compressed_page_table": lengths([[0], [1]]),
        "slots": True,
    },
    "page_table has shape": lambda x: {"page_table": lengths([[0]])},
    "cannot both": lambda x: {"page_table": lengths([[0], [1]]), "cu_seqlens_k": lengths([0] * 3)},
    "cu_seqlens_k has shape": lambda x: {"kv": x["kv"][0], "cu_seqlens_k": lengths([0, 1])},
    "seqlens_k has shape": lambda x: {"seqlens_k": lengths([1])},
    "seqlens_k has dtype": lambda x: {"seqlens_k": randn(2)},
    "window is -1": lambda x: {"window": -1},
    "k_offset is -1": lambda x: {"k_offset": -1},
    "rotary_table has 9 positions": lambda x: {"rotary_table": x["rotary_table"][:9]},
    "rotary_table has shape": lambda x: {"rotary_table": x["rotary_table"][:, :32]},
    "rotary_table has dtype": lambda x: {"rotary_table": x["rotary_table"].half()},
    "sinks has shape": lambda x: {"sinks": randn(5)},
    "scale is 0": lambda x: {"scale": 0.0},
    "out has shape": lambda x: {"out": x["q"][0]},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments(message):
    call = small()
    with pytest.raises(ValueError, match=message):
        run(**call | BAD_ARGUMENTS[message](call))


@pytest.mark.parametrize("name", ["compressed", "ratio", "window", "slots", "page_table", "out"])
def test_wrong_python_types(name):
    with pytest.raises(TypeError, match=f"^{name} has type list"):
        run(**small() | {name: [1]})


@gpu_kernels_only
def test_pages_that_hopper_cannot_read():
    call = small()
    call |= {"kv": pack_v4(call["kv"]), "compressed": pack_v4(randn(2, 3, 512))}
    with pytest.raises(NotImplementedError, match=r"compressed has pages 1752 bytes .* pad them"):
        run(**call)


@pytest.mark.skipif(not ON_CPU and DEVICE.type == "cpu", reason="the same as on the CPU")
@pytest.mark.usefixtures("fresh_compiler")
def test_compile():
    def layer(call, out):
        _, lse = run(**call, out=out, scale=0.1)
        return *run(**call | {"q": 2 * call["q"]}), lse + 1

    call = small()
    outs = [torch.zeros_like(call["q"]) for _ in range(2)]
    assert_same(compiled(layer)(call, outs[0]), layer(call, outs[1]))
    assert_same(*outs)
    arguments = _v4_attention.make_call(**call, return_lse=True)
    torch.library.opcheck(torch.ops.attentile.v4_attention, arguments, test_utils="test_faketensor")
