"""Run with `python -m pytest`."""

from project import Sentences, Tagger, Tagging, load

from runner import checks


def test_the_model_ignores_padding_gets_gradients_saves_and_learns():
    def model():
        return Tagger(Sentences.num_tokens, Sentences.num_tags, width=16)

    checks.check_all(model, Tagging(), load(size=100))
