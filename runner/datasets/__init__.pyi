from .partition import Partition as Partition
from .splits import Splits as Splits
from .tensors import Tensors as Tensors
