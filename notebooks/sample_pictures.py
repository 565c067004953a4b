"""Test pictures for the chapters, in which a fault is plain to see, and the verdict on a picture."""

from __future__ import annotations

from typing import Any

from casebook.worker.oracle import judge, thumbnail


def judge_picture(pixels: Any, reference: Any, bound: float, width: int) -> dict[str, Any]:
    """`judge`, for a row of three colours to a pixel. If they fill whole lines, it adds what `show_diff` draws."""
    verdict = judge(pixels, reference, bound)
    if len(pixels) % width or pixels.shape != reference.shape:
        return verdict
    picture, reference = (image.float().cpu().reshape(-1, width, 3) for image in (pixels, reference))
    difference = thumbnail((picture - reference).abs().amax(2), keep_peaks=True)
    images = {"picture": thumbnail(picture), "reference": thumbnail(reference), "difference": difference}
    return {**verdict, **images, "extent": [width, len(picture)]}


def roundings(count: int, like: Any) -> float:
    """So many roundings of a value near 1, in the type of the tensor `like`."""
    import torch

    return float(count * torch.finfo(like.dtype).eps)


def noise_picture(width: int, height: int) -> tuple[Any, Any]:
    """A palette of random colours, and each pixel's place in it. A reference need only be computed for the palette."""
    import torch

    return torch.rand(4099, 3), torch.randint(4099, (width * height,))


def ring_picture(width: int, height: int) -> tuple[Any, Any]:
    """The same, for rings on a gradient."""
    import torch

    y, x = torch.linspace(-1, 1, 90)[:, None].expand(90, 160), torch.linspace(-1.8, 1.8, 160).expand(90, 160)
    palette = torch.stack([x, y, torch.cos(7 * (x * x + y * y).sqrt())], -1).reshape(-1, 3)
    index = (torch.arange(height) * 90 // height)[:, None] * 160 + torch.arange(width) * 160 // width
    return palette, index.flatten()


def ring_channels(batch: int, channels: int, side: int) -> Any:
    """Square pictures with rings in every channel, as a convolution takes them."""
    import torch

    line = torch.linspace(-1, 1, side)
    radius = (line[:, None] ** 2 + line**2).sqrt()
    return torch.cos(10 * radius + 6.28 * torch.rand(batch, channels, 1, 1))


def colour_blends(pixels: int, width: int, seed: int) -> tuple[Any, Any]:
    """For each pixel, a 3x3 matrix that blends red, green and blue, and a 3x1 colour. Values lie from 0 to 1."""
    import torch

    torch.manual_seed(seed)
    place = torch.arange(pixels)
    x, y = place % width / width, place // width / width
    colours = torch.stack([x, (20 * torch.hypot(x - 0.5, y - 0.28)).cos(), (9 * y).sin()], 1) / 2 + 0.5
    return 0.7 * torch.eye(3).roll(1, 0) + 0.1 * torch.rand(pixels, 3, 3), colours[:, :, None]


def pixels_to_blur(side: int, head: int, seed: int) -> tuple[Any, Any]:
    """Attention's keys, in which neighbours are alike, and its values. A pixel's first three values are its colour."""
    import torch

    torch.manual_seed(seed)
    places = torch.cartesian_prod(*[torch.linspace(0, 1, side)] * 2)
    keys, values = (torch.cos(places @ (rate * torch.randn(2, head)) + 6.28 * torch.rand(head)) for rate in (10, 7))
    return (4 * keys / head**0.25)[None, None], ((1 + values) / 2)[None, None]
