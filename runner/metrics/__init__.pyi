from .artifacts import Matrix as Matrix
from .artifacts import Table as Table
from .mean import Mean as Mean
from .mean import Perplexity as Perplexity
from .tally import Metric as Metric
from .tally import Tally as Tally
