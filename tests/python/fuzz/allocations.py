"""Guard bands around what the library allocates: results, gradients and copies."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuzz.placement import GUARD_BYTE, NAN_BYTE
from harness import BACKEND

_BAND_BYTES = 4096
_ALLOCATORS = (torch.ops.aten.empty_strided.default, torch.ops.aten.new_empty.default)
_DEVICE_KEYS = torch.DispatchKeySet(getattr(torch.DispatchKey, BACKEND.device.type.upper()))


class GuardedAllocations(TorchDispatchMode):
    """It misses what bypasses the dispatcher: the binding's CPU tensors, and raw GPU memory."""

    def __init__(self):
        super().__init__()
        self._buffers = []

    @property
    def count(self):
        return len(self._buffers)

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "attentile":
            # A plain call would run the binding with this mode switched off.
            with self:
                return operator.redispatch(_DEVICE_KEYS, *arguments, **options or {})
        result = operator(*arguments, **options or {})
        return self.guarded_like(result) if operator in _ALLOCATORS else result

    def guarded_like(self, x):
        """It holds rubbish, so that an element that is never written cannot pass."""
        size = x.untyped_storage().nbytes()
        if size == 0:
            return x
        buffer = x.new_full((size + 2 * _BAND_BYTES,), GUARD_BYTE, dtype=torch.uint8)
        if x.dtype != torch.int32:
            buffer[_BAND_BYTES:-_BAND_BYTES].fill_(NAN_BYTE)
        self._buffers.append((buffer, f"{x.dtype} {list(x.shape)}"))
        storage, offset = buffer.untyped_storage(), _BAND_BYTES // x.itemsize
        return x.new_empty(0).set_(storage, offset, x.shape, x.stride())

    def assert_bands_untouched(self):
        if not self._buffers:
            return
        bands = [band for x, _ in self._buffers for band in (x[:_BAND_BYTES], x[-_BAND_BYTES:])]
        touched = (torch.cat(bands).cpu() != GUARD_BYTE).view(len(self._buffers), -1).any(1)
        for is_touched, (_, name) in zip(touched.tolist(), self._buffers, strict=True):
            assert not is_touched, f"written outside a workspace or a new tensor, {name}"
