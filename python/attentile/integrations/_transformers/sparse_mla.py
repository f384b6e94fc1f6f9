"""DeepSeek-V3.2's attention module in its absorbed form, on the indexer and on sparse attention.

transformers' cache layers then hold other contents: as keys [B, 1, N, 576], as values nothing, and
as the indexer's keys [B, N, 132] bytes, which are pages of one token.
"""

from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention

from attentile import indexer, mla

_LATENT_DIM = 512
_ROPE_DIM = 64
_INDEX_DIM = 128
_INDEX_TOKEN_BYTES = 132
_SIZES = {
    "kv_lora_rank": range(_LATENT_DIM, _LATENT_DIM + 1),
    "qk_rope_head_dim": range(_ROPE_DIM, _ROPE_DIM + 1),
    "index_head_dim": range(_INDEX_DIM, _INDEX_DIM + 1),
    "index_n_heads": range(1, 65),
    "index_topk": range(1, 4097),
}


def replace_modules(model: nn.Module) -> None:
    # Later versions hand the layer its cache and its mask in other ways.
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 24):
        raise NotImplementedError(
            "use_sparse_mla needs transformers before 5.24, and this is "
            f"{transformers.__version__}; `pip install 'transformers<5.23'` gives a tested one"
        )
    modules = [module for module in model.modules() if isinstance(module, DeepseekV32Attention)]
    if not modules:
        raise ValueError(f"{type(model).__name__} has no attention layer of deepseek_v32")
    for module in modules:
        for name, allowed in _SIZES.items():
            if (size := getattr(module.config, name)) not in allowed:
                wanted = f"up to {allowed[-1]}" if len(allowed) > 1 else allowed[0]
                raise NotImplementedError(f"{name} is {size}; sparse MLA takes {wanted}")
    for module in modules:
        module.__class__ = SparseMla
        # A device map wraps the method that it found.
        if hasattr(module, "_old_forward"):
            vars(module)["_old_forward"] = MethodType(SparseMla.forward, module)


class SparseMla(DeepseekV32Attention):
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        past_key_values: Any = None,
        position_ids: Tensor | None = None,
        **extras: Any,
    ) -> tuple[Tensor, None]:
        self._refuse_unsupported(hidden_states, attention_mask, extras)
        batch, length = hidden_states.shape[:2]
        tokens = batch * length
        x = hidden_states.flatten(0, 1)
        # The model has worked out each token's angles, so the table has a row for each.
        angles = torch.cat([part[..., : _ROPE_DIM // 2] for part in position_embeddings], -1)
        rope: dict[str, Any] = {
            "positions": torch.arange(tokens, device=x.device),
            "rotary_table": angles.float().expand(batch, length, -1).flatten(0, 1),
        }
        keys, index_keys = (new.unflatten(0, (batch, length)) for new in self._new_keys(x, rope))
        if past_key_values is not None:
            keys, _ = past_key_values.update(keys[:, None], keys[:, None, :, :0], self.layer_idx)
            index_keys = past_key_values.update_indexer(index_keys, self.layer_idx)

        compressed = self.q_a_layernorm(self.q_a_proj(x))
        heads = self.q_b_proj(compressed).view(tokens, -1, self.qk_head_dim)
        q_plain, q_rope = heads.split([self.qk_nope_head_dim, _ROPE_DIM], -1)
        to_keys, to_values = self._expansions(q_plain)
        weights_proj = self.indexer.weights_proj
        q, index_q, weights = mla.prepare_query(
            q_rope,
            q_latent=torch.einsum("thd,hdc->thc", q_plain, to_keys),
            index_q=self.indexer.wq_b(compressed).view(tokens, -1, _INDEX_DIM),
            index_weights=weights_proj(x.to(weights_proj.weight.dtype)),
            **rope,
        )

        # Slots count by the mask's width, so any other than the cache's must raise.
        mask = attention_mask[:, 0].expand(batch, length, index_keys.shape[1])
        visible = mask if mask.dtype == torch.bool else mask == 0
        chosen = select(index_q, index_keys, weights, visible, self.indexer.index_topk)
        slots = _visible_slots(chosen, visible)
        out = mla.sparse_attention(q, keys.flatten(0, -2), slots, scale=self.scaling)
        out = torch.einsum("thc,hdc->thd", out, to_values)
        return self.o_proj(out.reshape(batch, length, -1)), None

    def _new_keys(self: Any, x: Tensor, rope: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """A row for each token of `x`, in each cache's format."""
        latent, k_rope = self.kv_a_proj_with_mqa(x).split([_LATENT_DIM, _ROPE_DIM], -1)
        keys = latent.new_empty(len(x), 1, _LATENT_DIM + _ROPE_DIM)
        index_keys = x.new_empty(len(x), 1, _INDEX_TOKEN_BYTES, dtype=torch.uint8)
        where = rope | {"slots": rope["positions"]}
        norm = self.kv_a_layernorm
        mla.write_cache(
            keys, latent, k_rope, norm_weight=norm.weight, norm_eps=norm.variance_epsilon, **where
        )
        norm = self.indexer.k_norm
        indexer.write_cache(
            index_keys, self.indexer.wk(x), norm_weight=norm.weight, norm_bias=norm.bias,
            norm_eps=norm.eps, **where,
        )  # fmt: skip
        return keys[:, 0], index_keys[:, 0]

    def _expansions(self: Any, like: Tensor) -> tuple[Tensor, ...]:
        """Each head's matrices [H, size, 512] from a latent to its key, and to its value."""
        if type(self.kv_b_proj) is nn.Linear:
            weight = self.kv_b_proj.weight
        else:  # A quantised or adapted layer's `weight` is not what it multiplies by.
            weight = self.kv_b_proj(torch.eye(_LATENT_DIM, dtype=like.dtype, device=like.device)).T
        sizes = [self.qk_nope_head_dim, self.v_head_dim]
        return tuple(weight.unflatten(0, (-1, sum(sizes))).split(sizes, 1))

    def _refuse_unsupported(self, x: Tensor, mask: Tensor, extras: dict[str, Any]) -> None:
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters())):
            raise NotImplementedError("use_sparse_mla has no backward pass; use torch.no_grad()")
        if self.training and self.attention_dropout > 0:
            raise NotImplementedError("sparse MLA has no dropout; use eval()")
        if mask.shape[1] != 1:
            raise NotImplementedError(
                f"sparse MLA got an attention_mask for {mask.shape[1]} heads; they share their "
                "keys, so it takes one for all"
            )
        if extras.get("output_attentions", self.config.output_attentions):
            raise NotImplementedError("sparse MLA got output_attentions=True, but forms no weights")
        if extras.get("cu_seq_lens_q") is not None:
            raise NotImplementedError(
                "sparse MLA got cu_seq_lens_q; pack documents by position_ids alone"
            )


def select(q: Tensor, keys: Tensor, weights: Tensor, visible: Tensor, topk: int) -> Tensor:
    """Each token's best keys [B, S, K]. With too few visible ones, the rest are hidden ones or -1.

    A mask may have holes, so this cannot be `indexer.select`, which takes ranges.
    """
    batch, length, room = visible.shape
    codes, scales = keys.flatten(0, 1).split([_INDEX_DIM, _INDEX_TOKEN_BYTES - _INDEX_DIM], -1)
    # A copy, since Inductor cannot view booleans as bytes.
    reach = room - visible.flip(-1).to(torch.uint8).argmax(-1)
    starts = _first_slots(visible).expand(batch, length)
    logits = indexer.logits(
        q,
        codes.view(torch.float8_e4m3fn),
        weights,
        k_scale=scales.view(torch.float32)[:, 0],
        starts=starts.flatten(),
        ends=(starts + reach).flatten(),
        max_seqlen_k=room,
        fill=False,
    )
    logits = logits.view(visible.shape).masked_fill_(~visible, -torch.inf)
    return indexer.topk(logits, min(topk, room), ends=reach)


def _first_slots(visible: Tensor) -> Tensor:
    """[B, 1]: where each sequence starts once the batch is flattened."""
    batch, _, room = visible.shape
    return torch.arange(batch, dtype=torch.int32, device=visible.device)[:, None] * room


def _visible_slots(chosen: Tensor, visible: Tensor) -> Tensor:
    counts = visible.gather(-1, chosen.clamp(min=0).long()) & (chosen >= 0)
    return torch.where(counts, chosen + _first_slots(visible)[..., None], -1).flatten(0, 1)
