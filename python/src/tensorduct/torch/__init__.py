"""tensorduct for PyTorch. Importing it registers the "tensorduct" backend of torch.distributed."""

from ._backend import register
from ._diloco import DiLoCo
from ._embedding import Embedding, EmbeddingOptimizer
from ._hook import Int8State, int8_hook

__all__ = ["DiLoCo", "Embedding", "EmbeddingOptimizer", "Int8State", "int8_hook"]

register()
