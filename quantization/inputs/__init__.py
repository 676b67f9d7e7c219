"""From packed rows to a model's inputs: selecting features, filling and marking missing values, and normalizing."""

from .model_inputs import ModelInputs
from .options import Fill, Marks, Method, Names, Normalize, model_inputs
from .view import CodecView

__all__ = ["CodecView", "Fill", "Marks", "Method", "ModelInputs", "Names", "Normalize", "model_inputs"]
