import pytest
import torch
from torch import nn

from unpause.optim import parameter_groups


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))


class NormLinear(nn.Linear):
    pass


def network():
    blocks = nn.ModuleList(nn.ModuleDict({"mix": nn.Linear(2, 2), "norm": nn.LayerNorm(2)}) for _ in range(3))
    return nn.ModuleDict({"embed": nn.Embedding(4, 2), "blocks": blocks, "head": nn.Linear(2, 4)})


def settings(model, **options):
    groups = torch.optim.AdamW(parameter_groups(model, lr=1.0, weight_decay=0.1, **options)).param_groups
    by_parameter = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    return {name: by_parameter[p] for name, p in model.named_parameters() if p in by_parameter}


def test_only_ordinary_weights_decay():
    model = nn.ModuleList(
        [
            nn.Embedding(2, 2),
            nn.BatchNorm2d(2),
            OwnRMSNorm(),
            nn.LSTM(2, 2),
            nn.MultiheadAttention(2, 1),
            NormLinear(2, 2),
        ]
    )
    decayed = {name for name, (_, decay) in settings(model).items() if decay}
    assert decayed == {"3.weight_ih_l0", "3.weight_hh_l0", "4.in_proj_weight", "4.out_proj.weight", "5.weight"}


def test_layer_decay_keeps_the_no_decay_groups_and_own_settings():
    model = network()
    model.blocks[1].mix.weight._optim = {"lr": 0.2, "weight_decay": 0.3}
    found = settings(model, layer_decay=0.5, layers=model.blocks)
    assert found["embed.weight"] == found["blocks.0.mix.bias"] == found["blocks.0.norm.weight"] == (0.25, 0)
    assert found["blocks.0.mix.weight"] == (0.25, 0.1)
    assert found["blocks.1.mix.weight"] == (0.1, 0.3)
    assert found["blocks.2.mix.weight"] == found["head.weight"] == (1, 0.1)


def test_tied_parameter_appears_once_and_frozen_ones_never():
    model = network()
    model.head.weight = model.embed.weight
    model.blocks.requires_grad_(False)
    assert settings(model) == {"embed.weight": (1, 0), "head.bias": (1, 0)}


def test_groups_keep_their_members_when_the_decay_changes():
    model = network()
    sizes = [[len(g["params"]) for g in parameter_groups(model, lr=1, weight_decay=decay)] for decay in (0, 0.1)]
    assert sizes[0] == sizes[1]


def test_more_names_can_be_spared_decay():
    found = settings(network(), no_decay=["head", "*.1.mix"])
    assert {name for name, (_, decay) in found.items() if decay} == {"blocks.0.mix.weight", "blocks.2.mix.weight"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"no_decay": ["haed.weight"]}, "Did you mean head.weight"),
        ({"layer_decay": 0.5}, "needs `layers`"),
        ({"layer_decay": 0.5, "layers": [nn.Linear(1, 1)]}, "own blocks"),
        ({"layer_decay": 0}, "above 0"),
    ],
)
def test_setting_that_would_do_nothing_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        settings(network(), **options)


def test_table_has_a_row_for_each_group(capsys):
    model = network()
    model.head.weight._optim = {"betas": (0.5, 0.9)}
    groups = parameter_groups(model, lr=0.001, weight_decay=0.1, show=True)
    heading, *rows = capsys.readouterr().out.splitlines()
    assert heading.split() == ["group", "lr", "weight_decay", "betas", "size", "parameters"]
    assert len(rows) == len(groups) == 3
    assert rows[2].split() == ["2", "0.001", "0.1", "(0.5,", "0.9)", "8", "head.weight"]
