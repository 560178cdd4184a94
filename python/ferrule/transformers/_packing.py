"""Moves weights that are mapped from a checkpoint's file into memory that is faster to read.

There they lie in huge pages, and projections of one input follow each other, so that one call
serves them. Each still has a storage of its own, so no code that saves or copies can tell.
"""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

_NEIGHBOURS = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}
_BYTES_AT_ONCE = 1 << 22
_FILE_PAGE = 1 << 61  # In an entry of Linux's pagemap. A page loses it once it is written to.

_blocks: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()  # By address.


def pack(model: Any) -> None:
    groups = [group for group in _groups(model) if all(map(_is_mapped_from_a_file, group))]
    # Blocks that are all there before any is written share huge pages across their ends.
    blocks = [_new_block(sum(tensor.nbytes for tensor in group)) for group in groups]
    for group, block in zip(groups, blocks, strict=True):
        offset = 0
        for parameter in group:
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = _moved(parameter.detach(), block, offset)
            offset += parameter.nbytes
        _blocks[group[0].data_ptr()] = block


def joined(tensors: Sequence[Tensor]) -> Tensor | None:
    """Return their concatenation as a view, if they still lie as they were packed."""
    first = tensors[0]
    block = _blocks.get(first.data_ptr())
    if (
        block is None
        or not first.is_cpu
        or len(block) != sum(tensor.nbytes for tensor in tensors)
        or not all(tensor.is_contiguous() for tensor in tensors)
        or any(a.data_ptr() + a.nbytes != b.data_ptr() for a, b in pairwise(tensors))
    ):
        return None
    return torch.frombuffer(block, dtype=first.dtype).view(-1, *first.shape[1:])


def _groups(model: Any) -> list[list[Tensor]]:
    groups: dict[tuple[str, str, torch.dtype], list[Tensor]] = {}
    head = getattr(model.lm_head, "weight", None)
    for name, parameter in model.named_parameters():
        if "embed_tokens" in name and parameter is not head:
            continue  # Few of its rows are ever read.
        owner, _, kind = name.rpartition(".")
        parent, _, child = owner.rpartition(".")
        has_neighbours = child in _NEIGHBOURS.get(parent.rpartition(".")[2], ())
        key = parent if has_neighbours else owner, kind, parameter.dtype
        groups.setdefault(key, []).append(parameter)
    return list(groups.values())


def _new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel has no huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _moved(source: Tensor, block: mmap.mmap, offset: int) -> Tensor:
    """Copy a piece at a time and unmap each, so that the process never holds the weights twice."""
    target = torch.frombuffer(block, dtype=source.dtype, count=source.numel(), offset=offset)
    length = _BYTES_AT_ONCE // source.itemsize
    for to, piece in zip(target.split(length), source.view(-1).split(length), strict=True):
        to.copy_(piece)
        first = -(-piece.data_ptr() // mmap.PAGESIZE)
        count = (piece.data_ptr() + piece.nbytes) // mmap.PAGESIZE - first
        if count > 0 and _are_file_pages(first, count):  # Then any other view reads them again.
            span = (ctypes.c_size_t(pages * mmap.PAGESIZE) for pages in (first, count))
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
    return target.view(source.shape)


def _is_mapped_from_a_file(tensor: Tensor) -> bool:
    is_plain = type(tensor) is nn.Parameter and tensor.is_cpu and tensor.layout == torch.strided
    if not is_plain or not tensor.is_contiguous() or not tensor.numel() or tensor.is_shared():
        return False
    ctypes.string_at(tensor.data_ptr(), 1)  # Only a page that has been read has an entry.
    return _are_file_pages(tensor.data_ptr() // mmap.PAGESIZE, 1)


def _are_file_pages(first: int, count: int) -> bool:
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            pagemap.seek(8 * first)
            entries = np.frombuffer(pagemap.read(8 * count), np.uint64)
    except OSError:
        return False
    return int(np.count_nonzero(entries & np.uint64(_FILE_PAGE))) == count
