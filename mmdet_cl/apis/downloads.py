"""``download-voc``."""

from pathlib import Path

from torchvision.datasets import VOCDetection

from ..utils.errors import InputError

_SETS = (('2007', 'trainval'), ('2007', 'test'), ('2012', 'trainval'))


def download_voc(root: str | Path = 'data') -> Path:
    """Download VOC2007 and VOC2012, about 2.9 GB, through torchvision.

    An archive that is already in ``root`` is checked and not fetched again.

    Returns:
        The ``VOCdevkit`` directory.
    """
    for year, image_set in _SETS:
        try:
            VOCDetection(str(root), year, image_set, download=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f'Cannot download VOC{year} {image_set} into {root}: {error}'
            ) from None
    return Path(root, 'VOCdevkit')
