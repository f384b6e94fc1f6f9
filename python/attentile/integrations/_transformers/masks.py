"""The mask function, which transformers calls once a forward pass for each kind of layer."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from attentile.integrations._transformers import deepseek_v4
from attentile.integrations._transformers.packing import packed_band


class BandMask(Tensor):
    """A boolean [B, 1, Sq, Sk] mask, held as the options of `attention` that mean the same.

    Model code takes a mask for a tensor, and some of it computes with one. Only then are the
    entries made.
    """

    options: dict[str, Any]
    materialize: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        shape: tuple[int, ...],
        device: torch.device,
        options: dict[str, Any],
        materialize: Callable[[], Tensor],
    ) -> "BandMask":
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        mask.options = options
        mask.materialize = cache(lambda: materialize().contiguous())
        return mask

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # Reentrant checkpointing detaches its inputs.
            (mask,) = args
            return cls(mask.shape, mask.device, mask.options, mask.materialize)
        args, kwargs = tree_map_only(cls, cls._hand_over, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _hand_over(self) -> Tensor:
        # Whoever holds the entries may write to them, so from here on they alone count.
        # Detached aliases share the dictionary.
        self.options.clear()
        self.options["mask"] = self.materialize()
        return self.materialize()


def make_mask(**request: Any) -> Tensor | None:
    """A `BandMask` wherever one is exact and the model takes booleans, else an explicit mask."""
    if deepseek_v4.is_its_config(request.get("config")):
        additive: Tensor = masking_utils.eager_mask(**request)
        return additive
    if torch.compiler.is_compiling():
        # A compiled graph cannot make a BandMask, but no mask at all means plain causal.
        return None if _is_plain_causal(request) else _explicit_mask(request)

    _require_attention_interface(type(request.get("config")).__module__)
    if (band := _band(request)) is None:
        return _explicit_mask(request)
    # A static cache keeps its offset in a tensor, which it goes on to advance in place.
    request["q_offset"] = int(request["q_offset"])
    options = {
        **band,
        "align": "top_left",
        "q_offset": request["q_offset"],
        "k_offset": request["kv_offset"],
        "key_mask": _key_mask(request, causal=band["causal"]),
    }
    shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
    return BandMask(shape, request["device"], options, partial(_explicit_mask, request))


def _explicit_mask(request: dict[str, Any]) -> Tensor:
    no_skipping = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Tensor = masking_utils.sdpa_mask(**{**request, **no_skipping})
    return mask


def _band(request: dict[str, Any]) -> dict[str, Any] | None:
    """The options that give the requested pattern, padding apart, or None if there are none.

    transformers allows a "skip" only for its stock patterns: not for packed sequences or a model's
    own overlays, nor for decoding steps that it means to compile. It packs only without a cache.
    """
    size = request.get("local_size")
    if request.get("allow_is_bidirectional_skip"):
        return {"causal": False, "window": None if size is None else (size, size)}
    if not request.get("allow_is_causal_skip"):
        return packed_band(request["mask_function"])
    if request["mask_function"] is masking_utils.causal_mask_function:
        return {"causal": True}
    if size is None:
        return None

    is_window = size == getattr(request["config"], "sliding_window", None)
    is_chunk = size == getattr(request["config"], "attention_chunk_size", None)
    if is_window and not is_chunk:
        return {"causal": True, "window": (size - 1, 0)}
    # Chunks count from a sequence's first real token, which left padding moves.
    padding = request["attention_mask"]
    if is_chunk and not is_window and (padding is None or padding[:, 0].all()):
        return {"causal": True, "chunk": size}
    return None


def _key_mask(request: dict[str, Any], *, causal: bool) -> Tensor | None:
    """The padding mask over this layer's keys, or None if it would hide nothing more."""
    first, count = request["kv_offset"], request["kv_length"]
    padding = masking_utils.prepare_padding_mask(request["attention_mask"], count, first)
    if padding is None:
        return None
    # A causal mask already hides the unfilled part of a static cache.
    reach = request["q_offset"] + request["q_length"] if causal else first + count
    return None if padding[:, first:reach].all() else padding[:, first : first + count].contiguous()


def _is_plain_causal(request: dict[str, Any]) -> bool:
    return bool(
        request["mask_function"] is masking_utils.causal_mask_function
        and request.get("allow_is_causal_skip")
        and request["attention_mask"] is None
        and request["q_length"] == request["kv_length"]
    )


@cache
def _require_attention_interface(config_module: str) -> None:
    """Older models compute attention themselves, and would misread a boolean mask as additive."""
    name = config_module.replace(".configuration_", ".modeling_")
    if name == config_module or name not in sys.modules:
        return
    members = vars(sys.modules[name])
    has_attention = any(
        member.endswith("Attention") and getattr(value, "__module__", None) == name
        for member, value in members.items()
    )
    if has_attention and "ALL_ATTENTION_FUNCTIONS" not in members:
        raise NotImplementedError(
            f"attn_implementation='attentile' got a model from {name}, which computes "
            "attention itself; it takes models that use transformers' AttentionInterface"
        )
