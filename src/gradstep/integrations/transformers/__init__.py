"""The Hugging Face `Trainer`, with gradstep's average, report and private training."""

from gradstep.integrations.transformers.trainer import GradstepTrainer

__all__ = ["GradstepTrainer"]
