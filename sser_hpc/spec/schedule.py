"""Training options that the `hda` and `network` sections share, with different defaults."""

from typing import Annotated

from pydantic import Field

from sser_hpc.spec.limits import MAX_CHECKS, MAX_STEPS
from sser_hpc.spec.section import Section, option

Steps = Annotated[int, Field(description="Training steps.", ge=1, le=MAX_STEPS)]
BatchSize = Annotated[int, Field(description="Source clips in a step, plus as many target clips.", ge=2, le=4096)]
LearningRate = Annotated[float, Field(description="Peak rate of AdamW, with warm-up and cosine decay.", gt=0)]
Checks = Annotated[int, Field(description="Validations in a run. A sweep prunes only at these.", ge=1, le=MAX_CHECKS)]


class ScheduleConfig(Section):
    """The step count, optimiser settings and regularisation of a network."""

    steps: Steps
    batch_size: BatchSize
    learning_rate: LearningRate
    weight_decay: float = option(0.05, "AdamW's weight decay.", ge=0)
    label_smoothing: float = option(0.1, "Label smoothing.", ge=0, lt=1)
    ramp: float = option(0.3, "Fraction of steps over which each λ rises from 0.", ge=0, le=1)
    checks: Checks
    dropout: float
