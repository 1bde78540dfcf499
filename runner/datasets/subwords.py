"""Ids for pieces of words, fitted here or taken from a pretrained model."""

import json
from collections.abc import Iterable
from typing import Any, Self

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from runner.datasets.vocabulary import PADDING, RESERVED
from runner.errors import UserError, import_extra


class Subwords:
    """A tokenizer of the `tokenizers` library, from its JSON `definition`.

    `longest` is the most tokens that its pretrained model takes.
    """

    def __init__(self, definition: str, padding: int = PADDING, longest: int | None = None) -> None:
        self.definition, self.padding, self.longest = definition, padding, longest
        self.tokenizer = Tokenizer.from_str(definition)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.size: int = self.tokenizer.get_vocab_size()  # The library counts anew at each call.

    @classmethod
    def fit(
        cls, texts: Iterable[str], size: int, min_count: int = 1, lowercase: bool = False
    ) -> Self:
        """Byte-pair encoding over bytes, so that no text is unknown.

        Marking word starts by their space, not by a prefix on other pieces, keeps the library's
        training deterministic.
        """
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        if size < (least := len(RESERVED) + len(alphabet)):
            raise UserError(
                f"Subwords need dataset.max_vocabulary of at least {least}, not {size}."
            )
        tokenizer = Tokenizer(models.BPE())
        case = [normalizers.Lowercase()] if lowercase else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *case])
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=min_count,
            special_tokens=list(RESERVED),
            initial_alphabet=alphabet,
            show_progress=False,
        )
        tokenizer.train_from_iterator(texts, trainer)
        # With no added tokens, "<pad>" in a user's text stays text.
        return cls(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))

    @classmethod
    def pretrained(cls, name: str) -> Self:
        """The tokenizer of a Hugging Face model, by its name or folder."""
        transformers = import_extra("transformers", "huggingface")
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the tokenizer of dataset.pretrained: {error}") from error
        limited = loaded.model_max_length < 2**31  # No limit is written as 1e30.
        return cls(
            loaded.backend_tokenizer.to_str(),
            loaded.pad_token_id or PADDING,
            loaded.model_max_length if limited else None,
        )

    def encode(self, text: str, framed: bool = False) -> list[int]:
        """`framed` adds what a pretrained model expects around one input, such as [CLS]."""
        return self.tokenizer.encode(text, add_special_tokens=framed).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(list(ids))

    def state_dict(self) -> dict[str, Any]:
        """The arguments that build it again."""
        return {"definition": self.definition, "padding": self.padding, "longest": self.longest}

    def __len__(self) -> int:
        return self.size
