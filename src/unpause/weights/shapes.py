"""Making a tensor fit a parameter of another shape."""

import torch


def pad(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor | None:
    """The tensor in the leading corner of zeros, so that new input channels start without effect."""
    if tensor.dim() != len(shape) or any(old > new for old, new in zip(tensor.shape, shape, strict=True)):
        return None
    padded = tensor.new_zeros(shape)
    padded[tuple(slice(size) for size in tensor.shape)] = tensor
    return padded


def inflate(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor | None:
    """A 2-D kernel spread evenly over time, so that a still clip gives what its frame gave."""
    if len(shape) != 5 or tensor.shape != shape[:2] + shape[3:]:
        return None
    precise = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return (precise / shape[2]).unsqueeze(2).expand(shape)
