# ruff: noqa: F401, F403
from ..optimization import speed_up
from ..structures.box_batch import BoxBatch
from .adapters import *
from .backbones import *
from .dense_heads import *
from .detectors import *
from .losses import *
from .multi_scale import BatchSquareResize
from .necks import *
from .roi_heads import *
from .task_modules import *
from .teacher import Teacher
from .terms import *
from .verifiers import *
from .weight_expansion import expand_class_weights
