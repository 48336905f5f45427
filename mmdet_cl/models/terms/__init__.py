from .detection import DetectionTerm, GTPrimeTerm
from .distillation import (
    FeatureDistillationTerm,
    InterRelationTerm,
    OutputDistillationTerm,
)
from .elastic_response import ElasticResponseTerm
from .gt_prime_assigner import GTPrimeAssigner
from .inputs import StepData, TermInputs
from .missing_annotations import RPNDistillationTerm, UnbiasedDistillationTerm
from .prototypes import PrototypeTerm
from .rejection import BackgroundFeatureTerm, RejectionTerm
from .replay import ReplayTerm
from .restoration import FreezeOldOutputsTerm, RestoreOldRowsTerm
from .small_step import SmallStepTerm
from .soft_distillation import SoftDistillationTerm
from .student_teacher import StudentTeacherPair, forward_neck
from .term import Term, build_terms, compute_terms
from .whitening import WhiteningTerm

__all__ = [
    'BackgroundFeatureTerm', 'DetectionTerm', 'ElasticResponseTerm',
    'FeatureDistillationTerm', 'FreezeOldOutputsTerm', 'GTPrimeAssigner',
    'GTPrimeTerm', 'InterRelationTerm', 'OutputDistillationTerm',
    'PrototypeTerm', 'RPNDistillationTerm', 'RejectionTerm', 'ReplayTerm',
    'RestoreOldRowsTerm', 'SmallStepTerm', 'SoftDistillationTerm', 'StepData',
    'StudentTeacherPair', 'Term', 'TermInputs', 'UnbiasedDistillationTerm',
    'WhiteningTerm', 'build_terms', 'compute_terms', 'forward_neck',
]  # fmt: skip
