"""Ways to hold the same values in other memory."""

from functools import partial


def _offset(x, elements):
    return x.new_empty(x.numel() + elements)[elements:].view(x.shape).copy_(x)


def _swapped(x, first, second):
    first, second = max(first, -x.dim()), max(second, -x.dim())
    return x.transpose(first, second).contiguous().transpose(first, second)


def _padded_rows(x, extra):
    return x.new_empty(*x.shape[:-1], x.shape[-1] + extra)[..., : x.shape[-1]].copy_(x)


def _every_other(x):
    return x.new_empty(*x.shape[:-1], 2 * x.shape[-1])[..., ::2].copy_(x)


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads first": partial(_swapped, first=-3, second=-2),
    "tokens first": partial(_swapped, first=-4, second=-3),
    "rows transposed": partial(_swapped, first=-3, second=-1),
    "every other element": _every_other,
    "rows padded by 8": partial(_padded_rows, extra=8),
    "rows padded by 3": partial(_padded_rows, extra=3),
    **{f"offset by {count}": partial(_offset, elements=count) for count in (1, 2, 3, 8)},
}
