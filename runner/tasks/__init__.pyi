from .classification import Classification as Classification
