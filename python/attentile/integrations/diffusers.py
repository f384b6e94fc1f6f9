"""attentile in the attention processors of Hugging Face diffusers.

Most models have processors of their own, for their norms, rotations and text streams. So each is
kept, and only the `scaled_dot_product_attention` that it ends in is replaced.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import attentile
from attentile import _arguments
from attentile._masks.block_mask import BlockMask

__all__ = ["Settings", "restore_processors", "set_processors"]

_PYTORCH_ATTENTION = torch._C._nn.scaled_dot_product_attention


@dataclass(eq=False, slots=True)
class Settings:
    """How the layers compute self-attention. They read it at each call, so it may change.

    Joint attention over text and image tokens is self-attention. Cross-attention takes none of
    these settings.

    Attributes:
        fp8: Use `fp8_attention`, which is forward only.
        block_mask: As in `attention`, over the tokens in the order that the layer has them.
        key_ranges: Likewise.
    """

    fp8: bool = False
    block_mask: BlockMask | None = None
    key_ranges: Tensor | None = None


def set_processors(model: torch.nn.Module, *, fp8: bool = False) -> Settings:
    """Gives each attention layer of `model` a subclass of its processor that runs on attentile.

    Args:
        model: A diffusers model, or any part of one. A later call on a part gives that part
            settings of its own.
        fp8: The first value of the result's `fp8`.

    Returns:
        The settings that these layers share.
    """
    settings = Settings(fp8=_arguments.flag("fp8", fp8))
    for layer in _layers(model):
        # The copy shares the weights that a processor may have, under the same names.
        processor = copy.copy(layer.processor)
        processor.__class__ = _on_attentile(_own_class(processor))
        processor._attentile_settings = settings
        layer.set_processor(processor)
    return settings


def restore_processors(model: torch.nn.Module) -> None:
    """Undoes `set_processors` in all of `model`."""
    for layer in _layers(model):
        layer.processor.__class__ = _own_class(layer.processor)
        vars(layer.processor).pop("_attentile_settings", None)


def _layers(model: torch.nn.Module) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model has type {type(model).__name__}; it must be a torch.nn.Module, such as a "
            "pipeline's transformer or unet"
        )
    layers = [
        layer
        for layer in model.modules()
        if hasattr(layer, "set_processor") and getattr(layer, "processor", None) is not None
    ]
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, has no layer with a processor")
    return layers


def _own_class(processor: object) -> type:
    return getattr(processor, "_attentile_base", type(processor))


@functools.cache
def _on_attentile(base: type) -> type:
    """A subclass with the same name and signature, since diffusers reads both."""
    own_call: Callable[..., Any] = base.__call__
    positional = list(inspect.signature(own_call).parameters)[1:]

    @functools.wraps(own_call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_parallel_config", None) is not None:
            raise NotImplementedError("attentile's processors do not serve context parallelism")
        arguments = dict(zip(positional, args, strict=False)) | kwargs
        context = arguments.get("encoder_hidden_states")
        if context is arguments.get("hidden_states") and not _is_marked_cross(args[0]):
            context = None
        mode = _Redirection(self._attentile_settings, args[0], context)
        with mode:
            result = own_call(self, *args, **kwargs)
        if not mode.was_used:
            raise NotImplementedError(
                f"{base.__name__} did not call PyTorch's scaled_dot_product_attention, so "
                "attentile cannot serve it. Use diffusers' native attention backend without "
                "attentile.integrations.sdpa, or leave this layer out of set_processors."
            )
        return result

    def reduce(self: Any) -> tuple[Any, ...]:
        return _new_processor, (base,), vars(self)

    members = {"__call__": call, "__reduce__": reduce, "_attentile_base": base}
    return type(base.__name__, (base,), members)


def _new_processor(base: type) -> object:
    return object.__new__(_on_attentile(base))


def _is_marked_cross(layer: object) -> bool:
    return bool(getattr(layer, "is_cross_attention", False))


class _Redirection(TorchFunctionMode):
    """Serves the attention calls of one run of a processor."""

    def __init__(self, settings: Settings, layer: torch.nn.Module, context: object) -> None:
        super().__init__()
        self.settings = settings
        self.layer = layer
        self.context = context
        self.was_used = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.unflatten:  # torch.compile cannot trace the method inside a mode.
            func = torch.unflatten
        if func is not _PYTORCH_ATTENTION:
            return func(*args, **(kwargs or {}))
        out = self._attend(*args, **(kwargs or {}))
        self.was_used = True
        return out

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
        dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        if query.dim() != 4:
            raise NotImplementedError(
                f"the layer's query has shape {list(query.shape)}; it must be [B, H, Sq, D]"
            )
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        settings = Settings() if self._is_cross_attention(q, k) else self.settings
        options: dict[str, Any] = {"scale": scale, "causal": is_causal, "align": "top_left"}
        options |= _model_mask(attn_mask, k) | _custom_masks(settings, q, k)
        if not _arguments.flag("fp8", settings.fp8):
            out = attentile.attention(q, k, v, dropout=dropout_p, **options)
        elif dropout_p or "mask" in options:
            raise NotImplementedError(
                "fp8 is True, and the layer has dropout or an attention_mask with an axis of "
                "heads or queries; only 16-bit attention takes those"
            )
        else:
            out = attentile.fp8_attention(q, k, v, **options)
        # Callers may view() the result, so its heads and tokens lie in the order of the query's.
        result: Tensor = out.transpose(1, 2)
        return result.contiguous() if q.stride(2) > q.stride(1) else result

    def _is_cross_attention(self, q: Tensor, k: Tensor) -> bool:
        """Joint attention has a context too, but more keys than that. An adapter's follows it."""
        if self.was_used and q.shape[1] != k.shape[1]:
            return True
        if not isinstance(self.context, Tensor):
            return False
        return bool(_is_marked_cross(self.layer) or k.shape[1] == self.context.shape[1])


def _model_mask(mask: Tensor | None, k: Tensor) -> dict[str, Tensor]:
    """A mask of keys alone takes the faster options, which `fp8_attention` has too."""
    if mask is None:
        return {}
    mask = mask[(None,) * (4 - mask.dim())]
    if any(mask.shape[axis] != 1 and mask.stride(axis) != 0 for axis in (1, 2)):
        return {"mask": mask}
    of_keys = mask[:, 0, 0].expand(k.shape[:2])
    return {"key_mask": of_keys} if mask.dtype == torch.bool else {"key_bias": of_keys.float()}


def _custom_masks(settings: Settings, q: Tensor, k: Tensor) -> dict[str, Any]:
    if settings.block_mask is None and settings.key_ranges is None:
        return {}
    if q.shape[1] != k.shape[1]:
        raise NotImplementedError(
            f"a mask is set, and a layer that is not cross-attention has {q.shape[1]} queries and "
            f"{k.shape[1]} keys; leave that layer out of these settings"
        )
    return {"block_mask": settings.block_mask, "key_ranges": settings.key_ranges}
