from .reserved_bbox_head import ACTIVE_KEY, ReservedShared2FCBBoxHead

__all__ = ['ACTIVE_KEY', 'ReservedShared2FCBBoxHead']
