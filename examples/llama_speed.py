"""Times a model of Llama-3-8B's shape, with random weights, on attentile and on PyTorch's SDPA.

It prints a Markdown table of a training step, a prefill and a decoding step. Only attention differs
between the columns, and their logits are compared before they are timed.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import attentile
from attentile._bench.timing import CpuTimer, EventTimer, GraphTimer, Timer, median_seconds
from attentile._library import selected_backend, selected_device

DEVICE = selected_device()
ON_GPU = DEVICE.type == "cuda"
HEAD_SIZE, ROPE_BASE = 128, 500_000
# Of the logits, in the L2 norm. Two right kernels differ by the rounding of every layer to BF16.
MOST_DIFFERENCE = 0.05

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Sizes:
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    hidden: int = 14336
    vocabulary: int = 128256
    tokens: int = 8192
    decode_batch: int = 16

    @property
    def width(self) -> int:
        return self.heads * HEAD_SIZE


TINY = Sizes(layers=2, heads=2, kv_heads=1, hidden=256, vocabulary=256, tokens=96, decode_batch=2)


def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = attentile.attention(q, k, v, causal=True)
    return out


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = functional.scaled_dot_product_attention(
            q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
        )
    return out.transpose(1, 2)


def attentions() -> dict[str, Attention]:
    peers = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if ON_GPU else {}
    peers["SDPA's flash"] = SDPBackend.FLASH_ATTENTION
    return {"attentile": ours} | {name: partial(sdpa, backend) for name, backend in peers.items()}


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads = [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        self.norms = nn.ModuleList(nn.RMSNorm(sizes.width, eps=1e-5) for _ in range(2))
        self.qkv = nn.Linear(sizes.width, sum(self.heads) * HEAD_SIZE, bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.up = nn.Linear(sizes.width, 2 * sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)

    def forward(
        self, x: Tensor, attend: Attention, turn: tuple[Tensor, Tensor], cache: Tensor | None
    ) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (-1, HEAD_SIZE)).split(self.heads, -2)
        q, k = rotate(q, *turn), rotate(k, *turn)
        if cache is not None:
            cache[0, :, -1:], cache[1, :, -1:] = k, v
            k, v = cache
        x = x + self.out(attend(q, k, v).flatten(-2))
        gate, up = self.up(self.norms[1](x)).chunk(2, dim=-1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Model(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        rates = ROPE_BASE ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.arange(sizes.tokens)[:, None, None] * rates
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, attend: Attention, caches: Tensor | None = None) -> Tensor:
        """The last hidden states. The tokens are the last of their sequences."""
        turn = self.cos[-tokens.shape[1] :], self.sin[-tokens.shape[1] :]
        x: Tensor = self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            x = layer(x, attend, turn, None if caches is None else caches[index])
        states: Tensor = self.norm(x)
        return states


def random_tokens(sizes: Sizes, *shape: int) -> Tensor:
    return torch.randint(sizes.vocabulary, shape, device=DEVICE)


@torch.no_grad()
def next_logits(model: Model, tokens: Tensor, caches: Tensor | None, attend: Attention) -> Tensor:
    logits: Tensor = model.head(model(tokens, attend, caches)[:, -1])
    return logits


def milliseconds(
    step: Callable[[Attention], object], timer: Callable[[list[Callable[[], object]]], Timer]
) -> dict[str, float]:
    make = timer if ON_GPU else CpuTimer
    timers = {name: make([partial(step, attend)]) for name, attend in attentions().items()}
    return {name: 1e3 * seconds for name, seconds in median_seconds(timers, rounds=3).items()}


def compare(what: str, step: Callable[[Attention], Tensor]) -> None:
    logits = {name: step(attend).float() for name, attend in attentions().items()}
    own = logits.pop("attentile")
    for name, theirs in logits.items():
        if not (difference := float((own - theirs).norm() / theirs.norm())) <= MOST_DIFFERENCE:
            sys.exit(f"In {what}, attentile's logits differ from {name} by {difference:.3f}")


def prefill(model: Model, sizes: Sizes) -> dict[str, float]:
    step = partial(next_logits, model, random_tokens(sizes, 1, sizes.tokens), None)
    compare("prefill", step)
    return milliseconds(step, EventTimer)


def decode(model: Model, sizes: Sizes) -> dict[str, float]:
    shape = (sizes.layers, 2, sizes.decode_batch, sizes.tokens, sizes.kv_heads, HEAD_SIZE)
    caches = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
    step = partial(next_logits, model, random_tokens(sizes, sizes.decode_batch, 1), caches)
    compare("decoding", step)
    return milliseconds(step, GraphTimer)


def train(model: Model, sizes: Sizes) -> dict[str, float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = random_tokens(sizes, 1, sizes.tokens + 1)

    def step(attend: Attention) -> None:
        logits = model.head(model(tokens[:, :-1], attend))
        functional.cross_entropy(logits[0], tokens[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return milliseconds(step, EventTimer)


def layers_that_fit(sizes: Sizes) -> int:
    """In a training step, which holds weights, gradients and two moments, all in BF16."""
    layer_weights = sizes.width * (3 * sizes.width + 3 * sizes.hidden)
    layer = 8 * layer_weights + 2 * sizes.tokens * (8 * sizes.width + 4 * sizes.hidden)
    ends = 8 * sizes.vocabulary * (2 * sizes.width + sizes.tokens)
    return max(1, min(sizes.layers, int(0.9 * torch.cuda.mem_get_info()[0] - ends) // layer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small model, as without a GPU")
    parser.add_argument("--layers", type=int, help="default: as many of the 32 as fit")
    parser.add_argument("--tokens", type=int, help="the length of every sequence; default: 8192")
    parser.add_argument("--decode-batch", type=int, help="default: 16")
    options = vars(parser.parse_args())
    sizes = TINY if options.pop("tiny") or not ON_GPU else Sizes()
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if value < 1:
            parser.error(f"--{name.replace('_', '-')} got {value}; it must be 1 or more")
    sizes = replace(sizes, **given)
    if ON_GPU and "layers" not in given:
        sizes = replace(sizes, layers=layers_that_fit(sizes))

    torch.manual_seed(0)
    with DEVICE:
        model = Model(sizes).bfloat16()
    rows = {
        f"Prefill, 1 × {sizes.tokens}": prefill(model, sizes),
        f"Decoding step, {sizes.decode_batch} × {sizes.tokens}": decode(model, sizes),
        f"Training step, 1 × {sizes.tokens}": train(model, sizes),
    }

    card = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    print(f"{selected_backend()}, on {card}: {sizes.layers} layers of width {sizes.width}\n")
    print(f"| ms | {' | '.join(attentions())} | Speed-up |")
    print("|---|" + "--:|" * (len(attentions()) + 1))
    for name, times in rows.items():
        own, *others = times.values()
        cells = " | ".join(f"{time:.2f}" for time in times.values())
        print(f"| {name} | {cells} | {min(others) / own:.2f}× |")


if __name__ == "__main__":
    main()
