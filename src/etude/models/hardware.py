"""Chooses the device and the precision, knows its memory, and on a CPU avoids page faults."""

import ctypes
import platform

import psutil
import torch

from etude.core.errors import EtudeError


def choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise EtudeError(f"model.device: '{name}' is not a device. Use auto, cpu, cuda, cuda:1 or mps.") from None
    count = torch.accelerator.device_count()
    is_present = accelerator and device.type == accelerator.type and (device.index or 0) < count
    if device.type != "cpu" and not is_present:
        found = f"{count} {accelerator.type} device(s)" if accelerator else "only the CPU"
        raise EtudeError(f"model.device is '{name}', but torch {torch.__version__} sees {found}. Use auto.")
    return device


def enter_device(device: torch.device) -> None:
    """Makes it this thread's default, which collectives and some kernels go by."""
    if device.type not in ("cpu", "mps") and device.index is not None:
        torch.accelerator.set_device_index(device.index)


def device_memory(device: torch.device) -> tuple[int, int]:
    """The bytes that this process can use, counting those that it holds already, and the bytes in all."""
    if device.type in ("cpu", "mps"):
        return (total := psutil.virtual_memory().total), total
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    return free + module.memory_reserved(device), total


_OUT_OF_MEMORY_MESSAGES = ("DefaultCPUAllocator", "bad_alloc", "out of memory", "ALLOC_FAILED")
"""The CPU, Apple's GPU and CUDA's libraries raise a plain `RuntimeError`."""


def is_out_of_memory(error: BaseException) -> bool:
    says_so = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY_MESSAGES)
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    use_bfloat16 = _has_bfloat16(device) if name == "auto" else name == "bfloat16"
    return torch.bfloat16 if use_bfloat16 else torch.float32


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated bfloat16 is slower than float32."""
    match device.type:
        case "cuda":  # ROCm too
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        case "mps":
            return bool(torch.backends.mps.is_macos_or_newer(14, 0))
        case "cpu":
            capabilities = torch.cpu.get_capabilities()
            return any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return False


LARGEST_PACKED_MODEL = 2**31
"""Bytes. A packed copy doubles what the weights take, which a larger model cannot spare."""

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Has glibc reuse the activations' memory, where it would give it back and fault it in again on every pass."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
