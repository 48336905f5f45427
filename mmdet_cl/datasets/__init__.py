from .class_directories import ClassFolderDataset
from .disagreement_sampler import DisagreementSampler
from .incremental import IncrementalDataset
from .scale_shift import RandomScaleShift
from .transforms import CenterFit, CenterRandomWarp, RandomColorMatrix

__all__ = [
    'CenterFit', 'CenterRandomWarp', 'ClassFolderDataset',
    'DisagreementSampler', 'IncrementalDataset', 'RandomColorMatrix',
    'RandomScaleShift',
]  # fmt: skip
