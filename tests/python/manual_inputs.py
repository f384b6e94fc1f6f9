"""The variables that the manual's examples take for granted, by page and heading.

A set-up runs before the first example under its heading. Its parameters are pytest fixtures.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import attentile
from attentile import v4
from harness import batched, lengths, randn

FP8 = torch.float8_e4m3fn
SET_UPS = {}


def before(page, heading=""):
    """The heading "" stands for the page's title."""

    def register(function):
        SET_UPS[page, heading] = function
        return function

    return register


def half(*shape):
    return randn(*shape, dtype=torch.bfloat16)


def qkv(*shape, **options):
    return dict(zip("qkv", batched(*shape, **options), strict=True))


def page_table(batch, width):
    return torch.randperm(batch * width, dtype=torch.int32).view(batch, width)


@before("README.md")
def trainable():
    return {name: x.requires_grad_() for name, x in qkv(1, 64, 64).items()}


@before("compat.md", "flash-attn")
@before("fp8.md")
def tokens_first():
    return qkv(2, 64, 64)


@before("compat.md", "SageAttention")
@before("compat.md", "`scaled_dot_product_attention`")
def heads_first():
    return {name: half(2, 4, 64, 64) for name in "qkv"}


@before("compat.md", "FP8")
def quantised():
    tensors = {f"{name}8": x.to(FP8) for name, x in qkv(2, 64, 64).items()}
    return tensors | {f"{name}_scale": torch.rand(2, 1) for name in "qkv"}


@before("compat.md", "FlashMLA")
def latent_cache():
    layout = {"block_table": page_table(2, 2), "cache_seqlens": lengths([100, 7])}
    return {"q": half(2, 1, 16, 576), "cache": half(4, 64, 1, 576), **layout}


@before("compat.md", "MSLK")
def one_query():
    return qkv(2, 1, 1100) | {"seqlen_kv": lengths([1100, 300])}


@before("masks.md")
def scored_blocks():
    return qkv(1, 4096, 4096, heads=(1, 1)) | {"scores": torch.rand(1, 32, 32), "threshold": 0.9}


@before("masks.md", "Diffusers")
def video_pipeline():
    diffusers = pytest.importorskip("diffusers")
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=64, num_layers=1, in_channels=4, out_channels=4,
        text_dim=16, freq_dim=16, ffn_dim=32,
    )  # fmt: skip

    class Pipeline(SimpleNamespace):
        """A real one would need a text encoder, a tokenizer and an autoencoder."""

        @torch.no_grad()
        def __call__(self, prompt, callback_on_step_end):
            video = randn(1, 4, 4, 16, 16)
            for step in range(12):
                video = self.transformer(video, torch.tensor([step]), prompt).sample
                callback_on_step_end(self, step, step, {})
            return SimpleNamespace(frames=video)

    return {
        "pipe": Pipeline(transformer=transformer),
        "prompt": randn(1, 8, 16),
        "sparse_mask": attentile.masks.BlockMask.from_grid(torch.eye(2, dtype=torch.bool)),
    }


@before("moving.md", "FlashInfer")
def ragged_pages():
    layout = {"indptr": lengths([0, 3, 4]), "indices": lengths([5, 0, 2, 4]), "max_pages": 3}
    cache = half(6, 2, 16, 1, 64)
    # Only the listed pages' used slots are finite, so a wrong table or length gives NaN.
    cache[[1, 3]] = cache[2, :, 9:] = cache[4, :, 1:] = torch.nan
    return {"q": half(2, 4, 64), "cache": cache, "last_page_len": lengths([9, 1]), **layout}


@before("nsa.md", "Decoding")
def nsa_caches():
    caches = {name: half(8, 64, 1, 64) for name in ("k_cache", "v_cache", "k_entries", "v_entries")}
    layout = {"lengths": lengths([256, 70]), "pages": page_table(2, 4)}
    step = {"q": half(2, 1, 16, 64), "gates": torch.rand(2, 1, 16, 3)}
    return caches | layout | step | {"entry_pages": page_table(2, 1)}


@before("parallel.md")
def one_rank(monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    return qkv(1, 64, 64) | {"tokens": 64, "rank": 0, "world_size": 1}


@before("python-api.md", "Visibility")
def long_sequence():
    return qkv(1, 4352, 4352, heads=(1, 1))


@before("python-api.md", "Lengths")
def packed_documents():
    step = dict(zip(("new_q", "k_cache", "v_cache"), batched(2, 1, 64), strict=True))
    documents = {name: x[0] for name, x in qkv(1, 2048, 2048).items()}
    return documents | step | {"filled": lengths([64, 9])}


@before("python-api.md", "`explain` and `is_supported`")
def any_call():
    return qkv(1, 8, 8)


@before("transformers.md")
def small_model_under_the_real_name(monkeypatch, tmp_path):
    """A folder comes before the hub, so nothing is downloaded."""
    import transformers

    from models import DECODERS

    monkeypatch.chdir(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(DECODERS["smollm2"]())
    model.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return {}


@before("transformers.md", "DeepSeek-V3.2")
def sparse_model():
    import transformers

    from models import SMALL

    sizes = {"num_key_value_heads": 2, "q_lora_rank": 32, "index_n_heads": 8, "index_topk": 8}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.DeepseekV32Config(**SMALL | sizes)
    )
    model.generation_config.max_new_tokens = 2
    return {"model": model.eval(), "tokens": torch.randint(2, SMALL["vocab_size"], (1, 12))}


@before("v32-preparation.md")
def projections():
    tokens = 5
    return {
        "positions": torch.arange(tokens),
        "slots": torch.arange(tokens),
        "table": torch.rand(tokens, 64),
        "cache": torch.zeros(1, 64, 656, dtype=torch.uint8),
        "index_cache": torch.zeros(1, 64, 132, dtype=torch.uint8),
        "rms": torch.nn.RMSNorm(512),
        "norm": torch.nn.LayerNorm(128),
        "latent": half(tokens, 512),
        "k_rope": half(tokens, 64),
        "q_latent": half(tokens, 16, 512),
        "q_rope": half(tokens, 16, 64),
        "index_k": half(tokens, 128),
        "index_q": half(tokens, 64, 128),
        "weights": half(tokens, 64),
    }


@before("v32-indexer.md")
def indexer_keys():
    layout = {"table": page_table(2, 2), "lengths": lengths([100, 7])}
    cache = torch.zeros(4, 64, 132, dtype=torch.uint8)
    step = {"q": randn(2, 1, 64, 128, dtype=FP8), "weights": randn(2, 1, 64), "cache": cache}
    keys = {"k": randn(9, 128, dtype=FP8), "scales": torch.rand(9)}
    return step | layout | keys | {"starts": lengths([0, 4]), "ends": lengths([4, 9])}


@before("v4-indexer-loss.md", "Arguments")
def v4_layer():
    q, compressed = half(2, 32, 16, 512), half(2, 8, 512)
    visible = (torch.arange(32)[:, None] + 1) // 4
    indices = torch.where(torch.arange(4) < visible, torch.arange(4), -1).int().repeat(2, 1, 1)
    _, lse = v4.attention(
        q, half(2, 32, 512), compressed, indices=indices, ratio=4, return_lse=True
    )
    index = {"index_q": half(2, 32, 8, 128), "index_k": half(2, 8, 128), "weights": randn(2, 32, 8)}
    return {"q": q, "compressed": compressed, "indices": indices, "lse": lse, **index}
