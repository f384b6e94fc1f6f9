"""Trains a small GPT on real text, with attentile and with PyTorch's attention, and compares them.

A seed fixes the first weights and the batches, so two runs of it differ only in their attention.
With --nsa it also trains with Native Sparse Attention.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

import attentile
from attentile._library import selected_backend, selected_device

VOCABULARY = 256  # Tokens are bytes.
PEAK_LEARNING_RATE = 1.5e-3

Attention = Callable[..., Tensor]  # of q, k and v, and for NSA the gates


def attentile_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = attentile.attention(q, k, v, causal=True)
    return out


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def sparse_attention(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
    """The paper's sizes, shrunk for a short context so that most keys stay unseen."""
    context = q.shape[1]
    block = 64 if context >= 4096 else 16
    out: Tensor = attentile.nsa.attention(
        q, k, v, gates, length=block // 2, stride=block // 4, block_size=block,
        count=min(max(context // block // 4, 4), 16), window=min(max(context // 8, 1), 512),
    )  # fmt: skip
    return out


ATTENTIONS: dict[str, Attention] = {
    "attentile": attentile_attention,
    "sdpa": pytorch_attention,
    "nsa": sparse_attention,
}
LINES = {"attentile": ("#d9480f", "-"), "sdpa": ("#4c78a8", "--"), "nsa": ("#2b8a3e", "-")}


@dataclass(frozen=True)
class Setting:
    layers: int
    heads: int
    head_dim: int
    context: int
    batch: int
    steps: int
    seeds: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


DEFAULTS = {
    "cuda": Setting(layers=4, heads=4, head_dim=128, context=4096, batch=4, steps=150, seeds=3),
    "cpu": Setting(layers=2, heads=2, head_dim=32, context=256, batch=4, steps=150, seeds=3),
}


@dataclass(frozen=True)
class Run:
    losses: list[float]
    tokens_per_second: float


class Block(nn.Module):
    def __init__(self, setting: Setting, attention: Attention) -> None:
        super().__init__()
        width = setting.width
        self.heads, self.attention = setting.heads, attention
        self.norm = nn.LayerNorm(width)
        self.to_qk = nn.Linear(width, 2 * width, bias=False)
        self.to_v = nn.Linear(width, width, bias=False)
        self.to_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )
        # Zeros draw no random numbers, which leaves the other weights as in a dense model.
        is_gated = attention is sparse_attention
        self.to_gates = nn.Parameter(torch.zeros(3 * self.heads, width)) if is_gated else None

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        normed = self.norm(x)
        v = self.to_v(normed).unflatten(-1, (self.heads, -1))
        # Rotary positions: each pair of channels is a complex number, turned by its token's angle.
        pairs = self.to_qk(normed).float().unflatten(-1, (2 * self.heads, -1, 2))
        turned = torch.view_as_real(torch.view_as_complex(pairs) * rotations)
        q, k = turned.flatten(-2).to(v.dtype).chunk(2, dim=2)
        inputs = [q, k, v]
        if self.to_gates is not None:
            inputs.append(functional.linear(normed, self.to_gates).sigmoid().unflatten(-1, (-1, 3)))
        x = x + self.to_out(self.attention(*inputs).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


class GPT(nn.Module):
    def __init__(self, setting: Setting, attention: Attention) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, setting.width)
        self.blocks = nn.ModuleList(Block(setting, attention) for _ in range(setting.layers))
        self.head = nn.Sequential(nn.LayerNorm(setting.width), nn.Linear(setting.width, VOCABULARY))
        frequencies = 10_000 ** -(torch.arange(0, setting.head_dim, 2) / setting.head_dim)
        angles = torch.arange(setting.context)[:, None, None] * frequencies
        self.rotations = torch.polar(torch.ones_like(angles), angles)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.rotations)
        logits: Tensor = self.head(x)
        return logits


def train(setting: Setting, attention: Attention, text: Tensor, seed: int) -> Run:
    torch.manual_seed(seed)
    with text.device:
        model = GPT(setting, attention)
        starts = torch.randint(len(text) - setting.context, (setting.steps, setting.batch))
    passages = text.unfold(0, setting.context + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    in_bf16 = selected_backend() != "cpu"
    warm_up = setting.steps // 5

    losses, started = [], 0.0
    for step in range(setting.steps):
        if step == warm_up:  # The first steps also load kernels, so they are not timed.
            started = clock(text.device)
        decay = (1 + math.cos(math.pi * step / setting.steps)) / 2
        for group in optimizer.param_groups:
            group["lr"] = PEAK_LEARNING_RATE * min((step + 1) / (warm_up + 1), decay)
        tokens = passages[starts[step]].long()
        with torch.autocast(text.device.type, torch.bfloat16, enabled=in_bf16):
            logits = model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    timed_tokens = (setting.steps - warm_up) * setting.batch * setting.context
    speed = timed_tokens / (clock(text.device) - started)
    return Run(torch.stack(losses).tolist(), speed)


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def curves(runs: list[Run]) -> Tensor:
    """The losses, as [seeds, steps]."""
    return torch.tensor([run.losses for run in runs], dtype=torch.float64)


def median_speed(runs: list[Run]) -> float:
    return statistics.median(run.tokens_per_second for run in runs)


def agreement(runs: dict[str, list[Run]]) -> dict[str, float]:
    """How far apart the mean curves get, and the range that SDPA's own seeds span."""
    ours, theirs = curves(runs["attentile"]), curves(runs["sdpa"])
    gaps = (ours.mean(0) - theirs.mean(0)).abs()
    spreads = theirs.amax(0) - theirs.amin(0)
    step = int(gaps.argmax())
    return {
        "largest_gap": float(gaps[step]),
        "step": step,
        "spread_there": float(spreads[step]),
        "median_spread": float(spreads.median()),
    }


def plot(runs: dict[str, list[Run]], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    loss_axes, speed_axes = figure.subplots(1, 2, width_ratios=(3, 1))
    for name, group in runs.items():
        losses, (colour, line) = curves(group), LINES[name]
        steps = range(losses.shape[1])
        lowest, highest = losses.amin(0).tolist(), losses.amax(0).tolist()
        loss_axes.fill_between(steps, lowest, highest, color=colour, alpha=0.2, linewidth=0)
        loss_axes.plot(steps, losses.mean(0).tolist(), line, color=colour, label=name)
        speed_axes.bar_label(
            speed_axes.bar(name, median_speed(group) / 1e3, color=colour), fmt="%.0f"
        )
    loss_axes.set(xlabel="step", ylabel="training loss (nats a byte)")
    loss_axes.legend(title="mean and range of the seeds", frameon=False)
    speed_axes.set(ylabel="thousand tokens a second")
    for axes in (loss_axes, speed_axes):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=150)


def parse_arguments(defaults: Setting) -> tuple[Setting, bytes, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--json", type=Path, default="train_gpt.json", help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default="train_gpt.png", help="default: %(default)s")
    parser.add_argument("--nsa", action="store_true", help="also train with NSA")
    flags = {field.name: "--" + field.name.replace("_", "-") for field in fields(Setting)}
    for name, flag in flags.items():
        parser.add_argument(
            flag, type=int, default=getattr(defaults, name), help="default: %(default)s"
        )
    arguments = parser.parse_args()

    for name, flag in flags.items():
        if getattr(arguments, name) < 1:
            parser.error(f"{flag} got {getattr(arguments, name)}; it takes a positive integer")
    setting = Setting(**{name: getattr(arguments, name) for name in flags})
    if setting.head_dim % 2:
        parser.error(f"--head-dim got {setting.head_dim}; rotary positions take an even size")
    for flag, path in (("--json", arguments.json), ("--plot", arguments.plot)):
        if not path.parent.is_dir():
            parser.error(f"{flag} got {path}; it takes a file in a folder that exists")
    try:
        text = arguments.text.read_bytes() if arguments.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"--text cannot be read: {error}")
    if len(text) <= setting.context:
        parser.error(
            f"--text has {len(text)} bytes; it takes more than --context, {setting.context}"
        )
    return setting, text, arguments


def main() -> None:
    device = torch.device(selected_device())
    setting, raw_text, arguments = parse_arguments(DEFAULTS[device.type])
    text = torch.frombuffer(bytearray(raw_text), dtype=torch.uint8).to(device)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    title = (
        f"{setting.layers} layers, width {setting.width}, context {setting.context}, on {hardware}"
    )
    print(f"{title}; {len(text):,} bytes of text")

    runs: dict[str, list[Run]] = {name: [] for name in ATTENTIONS if name != "nsa" or arguments.nsa}
    for seed in range(setting.seeds):
        # A cool card runs faster, so they take turns to go first.
        for name in sorted(runs, reverse=seed % 2 == 0):
            run = train(setting, ATTENTIONS[name], text, seed)
            runs[name].append(run)
            print(
                f"seed {seed}, {name:9}: loss {run.losses[0]:.3f} to {run.losses[-1]:.3f}, "
                f"{run.tokens_per_second:,.0f} tokens/s",
                flush=True,
            )

    summary = agreement(runs)
    summary["speedup"] = median_speed(runs["attentile"]) / median_speed(runs["sdpa"])
    print(
        "The mean curves are at most {largest_gap:.2g} apart, at step {step}.\n"
        "SDPA's seeds span {spread_there:.2g} there, and {median_spread:.2g} at the median step.\n"
        "attentile trains at {speedup:.2f}× SDPA's speed.".format(**summary)
    )
    if arguments.nsa:
        last = {name: curves(runs[name])[:, -10:].mean() for name in ("nsa", "attentile")}
        print(
            "The last steps' mean loss is {nsa:.3f} with NSA, and {attentile:.3f} dense.".format(
                **last
            )
        )
    saved_runs = {name: [asdict(run) for run in group] for name, group in runs.items()}
    report = {"hardware": hardware, "setting": asdict(setting), **summary, "runs": saved_runs}
    arguments.json.write_text(json.dumps(report) + "\n")
    plot(runs, title, arguments.plot)
    print(f"Wrote {arguments.json} and {arguments.plot}")


if __name__ == "__main__":
    main()
