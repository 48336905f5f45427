"""Boxes and heatmaps, drawn over a training image."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

GT_COLOR, KEPT_COLOR, REJECTED_COLOR = '#56e0a0', '#66bbff', '#ff8a65'


def draw_image(axes: Axes, image: Tensor, title: str) -> None:
    """Draw a (3, H, W) BGR ``image`` in [0, 255] on ``axes``."""
    pixels = image.flip(0).permute(1, 2, 0).clamp(0, 255).byte().numpy()
    axes.imshow(pixels, extent=(0, image.size(2), image.size(1), 0))
    axes.set_title(title)
    axes.set_axis_off()


def draw_heatmap(axes: Axes, scores: Tensor, shape: Sequence[int]) -> None:
    """Draw (h, w) ``scores`` over an input of (height, width) ``shape``."""
    extent = (0, shape[1], shape[0], 0)
    values = scores.numpy()
    axes.imshow(values, 'magma', vmin=0, vmax=1, alpha=0.8, extent=extent)


def draw_box(axes: Axes, bbox: Tensor, text: str, color: str) -> None:
    """Draw an (x1, y1, x2, y2) ``bbox``, dashed if ``color`` is REJECTED."""
    x1, y1, x2, y2 = bbox.tolist()
    is_rejected = color == REJECTED_COLOR
    box = Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color)
    box.set(linewidth=1.5, linestyle='--' if is_rejected else '-')
    axes.add_patch(box)
    # A rejected box often coincides with a kept one, so its text goes below.
    on_right = x1 > axes.get_xlim()[1] / 2
    axes.text(
        x2 if on_right else x1,
        y2 if is_rejected else y1,
        text,
        fontsize=8,
        parse_math=False,
        in_layout=False,
        ha='right' if on_right else 'left',
        va='bottom' if is_rejected else 'top',
        bbox=dict(facecolor=color, alpha=0.85, pad=1, linewidth=0),
    )
