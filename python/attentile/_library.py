"""Loads the compiled library, and says what it holds."""

import os
from pathlib import Path

import torch

_BINDING = "libattentile_torch.so"


def directory() -> Path:
    """The folder that holds the shared libraries."""
    return Path(os.environ.get("ATTENTILE_LIBRARY_DIR") or Path(__file__).parent / "lib")


def _load() -> None:
    path = directory() / _BINDING
    if not path.is_file():
        raise ImportError(
            f"attentile is not built: {path} does not exist. Run `make` in the source folder, or "
            f"set ATTENTILE_LIBRARY_DIR to the folder that holds {_BINDING}."
        )
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise ImportError(
            f"{path} did not load: {error.__cause__ or error}. Reinstall attentile, or build it "
            "from source on this machine."
        ) from error


_load()
ops = torch.ops.attentile


def built_backends() -> list[str]:
    """The back ends in this build, as ATTENTILE_BACKEND spells them."""
    names: str = ops.built_backends()
    return names.split()


def built_architectures() -> list[tuple[int, int]]:
    """The compute capabilities that the GPU kernels were built for."""
    return [divmod(int(name), 10) for name in ops.built_architectures().split()]


def has_kernels_for(device: torch.device) -> bool:
    """Whether a CUDA device can run this build's code."""
    card = torch.cuda.get_device_capability(device)
    return any(built[0] == card[0] and built <= card for built in built_architectures())


def _gpu_backend() -> str | None:
    """The current card's default back end, which gives advice if it was built for other cards."""
    capability = torch.cuda.get_device_capability()
    if capability == (9, 0) and "hopper" in built_backends():
        return "hopper"
    return "portable" if capability >= (8, 0) and "portable" in built_backends() else None


def selected_backend() -> str:
    """The back end that ATTENTILE_BACKEND names; else the GPU's where one can run, else the CPU."""
    if name := os.environ.get("ATTENTILE_BACKEND"):
        return name
    return (_gpu_backend() if torch.cuda.is_available() else None) or "cpu"


def selected_device() -> torch.device:
    """The device whose tensors the selected back end takes."""
    return torch.device("cuda" if selected_backend() in ("hopper", "portable") else "cpu")
