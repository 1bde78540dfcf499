"""The base of every shipped dataset: splits read on demand, and what was fitted on them."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.datasets.labels import Label, LabelIds


class Splits(Mapping[str, Any]):
    """A mapping of splits whose constructor touches no file.

    A subclass reads all that depends on the training data from `self.fitted`, so that a saved run
    can still encode new examples once that data is gone.
    """

    # Mapping's own comparison would read every split.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @abstractmethod
    def names(self) -> Sequence[str]:
        """The splits that exist, told from the settings alone where that is possible."""

    @abstractmethod
    def load(self, name: str) -> Any:
        """Read one split. Called at most once a name."""

    @abstractmethod
    def fit(self) -> dict[str, Any]:
        """Learn from the training split: plain dicts, lists, strings, numbers and tensors."""

    @abstractmethod
    def read(self, path: str | Path) -> Any:
        """An unlabelled map-style split from a file, in memory that stays flat as it grows."""

    @abstractmethod
    def encode(self, records: Sequence[Any]) -> Any:
        """An unlabelled split from raw records in memory."""

    @cached_property
    def fitted(self) -> dict[str, Any]:
        return self.fit()

    def state_dict(self) -> dict[str, Any]:
        return self.fitted

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.fitted = dict(state)
        self._loaded.clear()

    @cached_property
    def _loaded(self) -> dict[str, Any]:
        return {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            if name not in self:
                raise KeyError(name)
            self._loaded[name] = self.load(name)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names())

    def __len__(self) -> int:
        return len(self.names())


class LabelledSplits(Splits):
    """Its `fit` gives `label_names`."""

    @property
    def label_names(self) -> list[Label]:
        return self.fitted["label_names"]

    @property
    def num_classes(self) -> int:
        return len(self.label_names)

    @cached_property
    def label_ids(self) -> LabelIds:
        return LabelIds(self.label_names)
