"""PyTorch's tensors as flat ones that a group takes, and back."""

from collections.abc import Sequence

import torch

from .. import InvalidInput, Tensor


def check_input(tensor: torch.Tensor) -> None:
    """Refuses a tensor that is not dense, or is on neither the CPU nor a CUDA device."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise InvalidInput(f"a tensor is on the device {tensor.device}; move it to the CPU")
    if tensor.layout != torch.strided:
        raise InvalidInput(f"only all_reduce takes a tensor with the layout {tensor.layout}")


def check_output(tensor: torch.Tensor, dtype: torch.dtype | None = None, count: int = -1) -> None:
    """Refuses a tensor that cannot be written, or cannot hold `count` elements of `dtype`."""
    check_input(tensor)
    dimensions = zip(tensor.shape, tensor.stride())
    if tensor.numel() and any(stride == 0 and size > 1 for size, stride in dimensions):
        raise InvalidInput("an output is expanded, so its elements share memory")
    if dtype is not None and tensor.dtype != dtype:
        raise InvalidInput(f"an output has the dtype {tensor.dtype}, but the input has {dtype}")
    if count >= 0 and tensor.numel() != count:
        raise InvalidInput(f"an output has {tensor.numel()} elements, but must have {count}")


def flatten(tensor: torch.Tensor, reduces: bool = False) -> torch.Tensor:
    """The elements in row-major order, in the same memory if they lie so.

    A complex number becomes two real ones. Unless the operation `reduces`, an 8-bit float becomes
    its byte, since DLPack does not have every kind of those.
    """
    check_input(tensor)
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if flat.is_complex():
        return torch.view_as_real(flat).view(-1)
    if flat.is_floating_point() and flat.element_size() == 1 and not reduces:
        return flat.view(torch.uint8)
    return flat


def fill(output: torch.Tensor, parts: Sequence[Tensor | torch.Tensor]) -> None:
    """Writes flat `parts`, one after another, into `output`. Any thread may call it."""
    # The mode belongs to a thread, and in this one any tensor may be written.
    with torch.inference_mode():
        pieces = [torch.from_dlpack(part) if isinstance(part, Tensor) else part for part in parts]
        flat = flatten(output, reduces=pieces[0].is_floating_point())
        count = sum(piece.numel() for piece in pieces)
        if count != flat.numel() or any(piece.dtype != flat.dtype for piece in pieces):
            raise InvalidInput(
                f"{count} elements of {pieces[0].dtype} have arrived, "
                f"but the output has {flat.numel()} of {flat.dtype}"
            )
        if count == 0:
            return
        is_in_place = flat.data_ptr() == output.data_ptr()
        if is_in_place and pieces[0].data_ptr() == flat.data_ptr():
            return
        # A write through `data` does not count as a change that autograd must know of.
        for place, piece in zip(flat.data.split([piece.numel() for piece in pieces]), pieces):
            place.copy_(piece)
        if not is_in_place:
            output.data.copy_(flat.view(output.dtype).view(output.shape))
