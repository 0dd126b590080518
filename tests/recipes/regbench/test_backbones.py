import pytest
import torch

from unpause import Refused
from unpause.recipes.regbench.backbones import Attention, NgramHead
from unpause.recipes.regbench.data import encode
from unpause.recipes.regbench.model import InContextLearner
from unpause.recipes.regbench.published import published_optimizer

BACKBONES = ["ngram", "transformer", "lstm"]


@pytest.fixture
def tokens():
    torch.manual_seed(0)
    return torch.randint(3, (2, 24))


@pytest.mark.parametrize("order", [0, 1, 2, 3])
def test_ngram_head_averages_what_followed_the_same_tokens(tokens, order):
    head, features = NgramHead(4, order), torch.randn(2, 24, 4)
    means = torch.zeros_like(features)
    for row, ids in enumerate(tokens.tolist()):
        for i in range(max(0, order - 1), len(ids)):
            if matches := [j for j in range(order, i) if ids[j - order : j] == ids[i - order + 1 : i + 1]]:
                means[row, i] = features[row, matches].mean(0)
    assert means.any()
    torch.testing.assert_close(head(features, tokens, 0), head.from_matches(means) + head.from_here(features))


@pytest.mark.parametrize("heads", [{}, *({"ngram_heads": [1, 2], "ngram_after": after} for after in (0, 1, 3))])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_stepping_and_reading_in_pieces_equal_reading_at_once(tokens, backbone, heads):
    """Since a step cannot see later tokens, this also shows that the backbone is causal."""
    model = InContextLearner(backbone, width=8, **heads)
    whole, _ = model(tokens)
    _, state = model(tokens[:, :10])
    torch.testing.assert_close(model(tokens[:, 10:], state)[0], whole[:, 10:])
    state = None
    for position in range(tokens.shape[1]):
        logits, state = model.step(tokens[:, position], state)
        torch.testing.assert_close(logits, whole[:, position])


@pytest.mark.parametrize("marked", [False, True])
def test_the_first_string_may_count_as_following_a_separator(marked):
    model = InContextLearner(width=8, depth=1, starts_after_separator=marked)
    matches = model.backbone.layers[0].mixer.matches(encode("ab|")[None], 0)
    assert matches[0, 2].tolist() == [marked, False, False]


def test_heads_go_in_after_the_layer_that_is_named():
    def mixers(backbone):
        model = InContextLearner(backbone, width=8, ngram_heads=[1, 3], ngram_after=1)
        kinds = NgramHead, Attention, torch.nn.LSTM
        return [getattr(one, "order", type(one).__name__) for one in model.modules() if isinstance(one, kinds)]

    assert mixers("transformer") == ["Attention", 1, 3, "Attention", "Attention"]
    assert mixers("lstm") == ["LSTM", 1, 3, "LSTM"]


@pytest.mark.parametrize(
    "settings", [{"ngram_heads": 3}, {"ngram_heads": [-1]}, {"ngram_heads": [1], "ngram_after": 4}, {"ngram_after": 1}]
)
def test_heads_that_cannot_be_placed_are_refused(settings):
    with pytest.raises(Refused, match=list(settings)[-1]):
        InContextLearner("lstm", **settings)


def test_the_published_model_starts_and_drops_out_as_gpt2_does(tokens):
    model = InContextLearner("transformer", width=128, depth=2, dropout=0.1, as_published=True)
    block = model.backbone.layers[1]
    assert model.decoder.weight is model.encoder.weight and model.decoder.bias is None
    weights = model.encoder, model.backbone.positions, block.mlp[1], block.mlp[3], block.mixer.output
    assert [one.weight.std().item() for one in weights] == pytest.approx([0.02, 0.02, 0.02, 0.01, 0.01], rel=0.05)
    assert (model.backbone.input_dropout.p, block.mixer.dropout, block.dropout.p) == (0.1, 0.1, 0)
    model.backbone.input_dropout.p = 0
    assert not torch.equal(model(tokens)[0], model(tokens)[0])
    assert torch.equal(model.eval()(tokens)[0], model(tokens)[0])


def test_the_published_optimizer_decays_everything_and_follows_one_cosine():
    model = InContextLearner("transformer", width=8, as_published=True)
    optimizer, schedule = published_optimizer(model, 5e-4, 0.1, warmup=10, steps=100, floor=0.1)
    [group] = optimizer.param_groups
    assert (group["betas"], group["weight_decay"]) == ((0.9, 0.999), 0.1)
    assert len(group["params"]) == len(list(model.parameters()))
    rates = [5e-4 * schedule.lr_lambdas[0](step) for step in (0, 5, 50, 100)]
    assert rates == pytest.approx([1e-6, 2.505e-4, 2.75e-4, 5e-5])
