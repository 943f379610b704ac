"""Image operations and random fields. Tensors are `[N, 1, H, W]` unless stated otherwise."""

import torch
from torch import Tensor
from torch.nn import functional


def sample_uniform(like: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """Return one uniform value in [`low`, `high`) per row of `like`, `[N, 1, 1, 1]`."""
    return torch.empty(len(like), 1, 1, 1, device=like.device).uniform_(low, high)


def sample_normal(like: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    """Return one normal value with `mean` and `std` per row of `like`, `[N, 1, 1, 1]`."""
    return torch.empty(len(like), 1, 1, 1, device=like.device).normal_(mean, std)


def sample_bernoulli(like: Tensor, probability: float) -> Tensor:
    """Return one boolean per row of `like`, `[N, 1, 1, 1]`, which is True with `probability`."""
    return sample_uniform(like) < probability


def sample_field(like: Tensor, resolution: int, channels: int = 1) -> Tensor:
    """Return smooth noise of about unit variance, with the rows and the size of `like`.

    Args:
        like: `[N, C, H, W]`.
        resolution: Independent values along each axis.
        channels: Of the output.
    """
    noise = torch.randn(len(like), channels, resolution, resolution, device=like.device)
    height, width = like.shape[2:]
    if 8 * resolution > height:
        return functional.interpolate(noise, (height, width), mode="bilinear") * 1.5
    # Bicubic interpolation is slow at full size, so it goes only to a quarter of it.
    noise = functional.interpolate(noise, (height // 4, width // 4), mode="bicubic")
    return functional.interpolate(noise, (height, width), mode="bilinear") * 1.15


def get_coordinates(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixel centers of `like` from 0 to 1: y `[1, 1, H, 1]` and x `[1, 1, 1, W]`."""
    y, x = ((torch.arange(size, device=like.device) + 0.5) / size for size in like.shape[2:])
    return y.view(1, 1, -1, 1), x.view(1, 1, 1, -1)


def smooth_box(images: Tensor, size: int = 3) -> Tensor:
    """Return the mean of `images` over `size` x `size` pixels, as float. `size` is odd."""
    images = functional.pad(images.float(), [size // 2] * 4, mode="replicate")
    for axis in (2, 3):  # sums of strided views are several times as fast as avg_pool2d on a CPU
        length = images.shape[axis] - size + 1
        if images.is_cuda:
            kernel = (size, 1) if axis == 2 else (1, size)
            images = functional.avg_pool2d(images, kernel, 1)
        else:
            total = images.narrow(axis, 0, length).clone()
            for offset in range(1, size):
                total += images.narrow(axis, offset, length)
            images = total / size
    return images


def dilate_mask(mask: Tensor, size: int = 3) -> Tensor:
    """Return a boolean mask dilated by a square of odd side `size`."""
    return smooth_box(mask, size) > 0


def reduce_resolution(images: Tensor, size: int) -> Tensor:
    """Resample `images` to `size` pixels across and back."""
    reduced = functional.interpolate(images, size, mode="area")
    return functional.interpolate(reduced, images.shape[2:], mode="bilinear")


def resample(
    images: Tensor, y: Tensor, x: Tensor, mode: str = "bilinear", padding: str = "border"
) -> Tensor:
    """Sample `images` `[N, C, H, W]` at coordinates from 0 to 1, which broadcast to the output.

    Args:
        images: Converted to float.
        y: Rows, `[N, 1, H', W']`.
        x: Columns, likewise.
        mode: The interpolation of `grid_sample`.
        padding: Its padding mode.
    """
    grid = torch.stack(torch.broadcast_tensors(x[:, 0], y[:, 0]), dim=-1).mul_(2).sub_(1)
    return functional.grid_sample(images.float(), grid, mode, padding, align_corners=False)


def compute_mean(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return each row's mean of `values`, weighted if `weights` is given, `[N, 1, 1, 1]`."""
    if weights is None:
        return values.float().mean(dim=(2, 3), keepdim=True)
    return compute_mean(values * weights) / (compute_mean(weights) + 1e-8)


def compute_max(values: Tensor) -> Tensor:
    """Return each row's maximum of `values`, `[N, 1, 1, 1]`."""
    return values.amax(dim=(2, 3), keepdim=True)


def sample_point(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return y and x `[N, 1, 1, 1]` of a random pixel among those with the largest `weights`."""
    height, width = weights.shape[2:]
    scores = weights + torch.rand(weights.shape, device=weights.device) / 2
    index = scores.flatten(1).argmax(dim=1).view(-1, 1, 1, 1)
    return (index // width + 0.5) / height, (index % width + 0.5) / width


def split_sides(images: Tensor) -> Tensor:
    """Map `images` `[N, 1, S, S]` to halves `[2 N, 1, S, S / 2]`, each lateral at column 0."""
    left, right = images.chunk(2, dim=3)
    return torch.cat([left, right.flip(3)])


def merge_sides(halves: Tensor) -> Tensor:
    """Invert `split_sides`: map `halves` `[2 N, 1, S, S / 2]` to `[N, 1, S, S]`."""
    left, right = halves.chunk(2)
    return torch.cat([left, right.flip(3)], dim=3)
