import pytest
import torch

from unpause.recipes.regbench.backbones import NgramHead
from unpause.recipes.regbench.model import InContextLearner

BACKBONES = ["ngram", "transformer", "lstm"]


@pytest.fixture
def tokens():
    torch.manual_seed(0)
    return torch.randint(3, (2, 24))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_ngram_head_averages_what_followed_the_same_tokens(tokens, order):
    head, features = NgramHead(4, order), torch.randn(2, 24, 4)
    means = torch.zeros_like(features)
    for row, ids in enumerate(tokens.tolist()):
        for i in range(order - 1, len(ids)):
            if matches := [j for j in range(order, i) if ids[j - order : j] == ids[i - order + 1 : i + 1]]:
                means[row, i] = features[row, matches].mean(0)
    assert means.any()
    torch.testing.assert_close(head(features, tokens, 0), head.from_matches(means) + head.from_here(features))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_stepping_and_reading_in_pieces_equal_reading_at_once(tokens, backbone):
    """Since a step cannot see later tokens, this also shows that the backbone is causal."""
    model = InContextLearner(backbone, width=8)
    whole, _ = model(tokens)
    _, state = model(tokens[:, :10])
    torch.testing.assert_close(model(tokens[:, 10:], state)[0], whole[:, 10:])
    state = None
    for position in range(tokens.shape[1]):
        logits, state = model.step(tokens[:, position], state)
        torch.testing.assert_close(logits, whole[:, position])
