import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from unpause import Refused
from unpause.config.init import Init
from unpause.weights.starting import check_init, freeze, load_init


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(**extra):
    return nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "head": nn.Linear(2, 3), **extra})


def start(model, weights, **rules):
    """Applies init, and returns the counts of the table that it prints."""
    torch.save(weights, "file.pt")
    init = Init.model_validate({"from": "file.pt", **rules})
    lines = load_init(model, init).lines
    freeze(model, init)
    return {line[: line.index(" ", 2)].strip(): int(next(filter(str.isdigit, line.split()))) for line in lines[1:]}


def assert_holds(model, weights):
    torch.testing.assert_close(list(model.state_dict().values()), list(weights.values()), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_forward_module.", "module._orig_mod.module."])
def test_weights_load_with_or_without_wrapper_prefixes(prefix):
    weights, model = network().state_dict(), network()
    table = start(model, {prefix + key: value for key, value in weights.items()})
    assert table == {"loaded": 6, "renamed": 0, "missing": 0, "unexpected": 0}
    assert_holds(model, weights)


@pytest.mark.parametrize("wrapper", ["_orig_mod", "module"])
def test_wrapped_submodule_matches_on_either_side(wrapper):
    def wrapped():
        return network(head=nn.ModuleDict({wrapper: nn.Linear(2, 3)}))

    for saved, model in (wrapped(), network()), (network(), wrapped()), (wrapped(), wrapped()):
        start(model, saved.state_dict())
        assert_holds(model, saved.state_dict())


def test_file_with_no_matching_key_is_refused_with_the_likely_rule():
    weights = network().state_dict()
    with pytest.raises(Refused, match=r"file.pt.*init.into=net\."):
        start(nn.ModuleDict({"net": network()}), weights)
    with pytest.raises(Refused, match=r'init.rename=\{model: ""\}'):
        start(network(), {f"model.{key}": value for key, value in weights.items()})
    with pytest.raises(Refused, match=r"Nothing in file\.pt"):
        start(network(), {"other": torch.zeros(1)})


def test_prefix_can_be_added_or_removed():
    weights, outer, inner = network().state_dict(), nn.ModuleDict({"net": network()}), network()
    start(outer, weights, into="net")
    start(inner, outer.state_dict(), rename={"net": ""})
    assert_holds(inner, weights)


@pytest.mark.parametrize("rules", [{"into": "net.", "rename": {"old.": ""}}, {"rename": {"old.": "net."}}])
def test_prefix_may_end_in_its_dot(rules):
    saved, model = nn.ModuleDict({"old": network()}), nn.ModuleDict({"net": network()})
    start(model, saved.state_dict(), **rules)
    assert_holds(model, saved.state_dict())


def test_module_is_not_told_that_its_weights_are_of_an_old_release():
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, weights, prefix, metadata, *rest):
            self.told = metadata.get("version")
            super()._load_from_state_dict(weights, prefix, metadata, *rest)

    model = Versioned(1, 1)
    start(model, {"bias": torch.ones(1)})
    assert model.told == 2


def test_renames_happen_at_once_and_drops_leave_fresh_values():
    saved, model = network(old=nn.Linear(1, 1)), network()
    head = model.head.weight.clone()
    table = start(model, saved.state_dict(), rename={"*.0": "*.1", "body.1": "body.0"}, drop="head")
    assert table == {"loaded": 4, "dropped": 2, "renamed": 4, "missing": 2, "unexpected": 2}
    assert torch.equal(model.body[0].weight, saved.body[1].weight)
    assert torch.equal(model.body[1].weight, saved.body[0].weight)
    assert torch.equal(model.head.weight, head)


def test_copy_fills_a_new_module_but_spares_a_trained_one():
    def conditioned():
        return nn.ModuleDict({"net": network(time_embed=nn.Linear(2, 2), cond_embed=nn.Linear(2, 2))})

    rule = {"*time_embed*": "*cond_embed*"}
    first, second, third = nn.ModuleDict({"net": network(time_embed=nn.Linear(2, 2))}), conditioned(), conditioned()
    start(second, first.state_dict(), copy=rule)
    assert_holds(second.net.cond_embed, first.net.time_embed.state_dict())
    assert_holds(second.net.time_embed, first.net.time_embed.state_dict())
    trained = conditioned().state_dict()
    start(third, trained, copy=rule)
    assert_holds(third, trained)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"drop": "haed"}, "init.drop: 'haed' matches nothing in file.pt. Did you mean head"),
        ({"drop": "bias"}, r"Did you mean '\*.bias'"),
        ({"drop": "hea"}, "matches nothing"),
        ({"drop": "*"}, "Nothing in file.pt"),
        ({"rename": {"tail": "head"}}, "init.rename: 'tail'"),
        ({"rename": {"head": "tail"}}, "the model lacks"),
        ({"rename": {"body.0": "body.1"}}, "two tensors"),
        ({"copy": {"tail": "head"}}, "init.copy: 'tail'"),
        ({"into": "net"}, "init.into"),
        ({"mismatch": {"tail": "skip"}}, "init.mismatch"),
        ({"ema_twins": {"tail": "tail_ema"}}, "init.ema_twins"),
        ({"rebuild_ema": "reinit_ema"}, "no method reinit_ema"),
        ({"transform": "no_such_module.function"}, "init.transform"),
        ({"checkpoint": "best"}, "not a run"),
        ({"freeze": "tail"}, "init.freeze: 'tail'"),
        ({"freeze": "*"}, "no parameter to train"),
        ({"unfreeze": "tail"}, "init.unfreeze"),
    ],
)
def test_rule_that_cannot_apply_is_refused(rules, message):
    with pytest.raises(Refused, match=message):
        start(network(), network().state_dict(), **rules)


def test_changed_shape_is_refused_with_both_shapes_unless_skipped():
    saved, model = network(), network(head=nn.Linear(2, 1))
    head = model.head.weight.clone()
    with pytest.raises(Refused, match=r"head.weight is \[3, 2\] in the file and \[1, 2\] in the model"):
        start(model, saved.state_dict())
    with pytest.raises(Refused, match="pad cannot bridge"):
        start(model, saved.state_dict(), mismatch="pad")
    assert start(model, saved.state_dict(), mismatch="skip")["skipped"] == 2
    assert torch.equal(model.head.weight, head)
    assert_holds(model.body, saved.body.state_dict())


def test_padded_convolution_ignores_its_new_channels():
    narrow, wide = nn.Conv2d(3, 4, 3), nn.Conv2d(6, 4, 3)
    start(wide, narrow.state_dict(), mismatch="pad")
    assert torch.equal(wide.weight[:, :3], narrow.weight)
    assert not wide.weight[:, 3:].any()


def test_inflated_convolution_treats_a_still_clip_as_its_frame():
    flat, deep, frame = nn.Conv2d(3, 4, 3), nn.Conv3d(3, 4, (5, 3, 3)), torch.randn(1, 3, 6, 6)
    start(deep, flat.state_dict(), mismatch="inflate")
    torch.testing.assert_close(deep(frame.unsqueeze(2).repeat(1, 1, 5, 1, 1)).squeeze(2), flat(frame))


class Averaging(nn.Module):
    """Keeps its average as latent-diffusion does: in buffers named without dots."""

    def __init__(self):
        super().__init__()
        self.model = network()
        self.reinit_ema()
        self.rebuilds = 0

    def reinit_ema(self):
        self.rebuilds = getattr(self, "rebuilds", 0) + 1
        self.model_ema = nn.Module()
        for name, parameter in self.model.named_parameters():
            self.model_ema.register_buffer(name.replace(".", ""), parameter.detach().clone())


def part(model, name):
    return {key: value for key, value in model.state_dict().items() if key.startswith(f"{name}.")}


def test_missing_weights_are_filled_from_their_ema_twins():
    saved, model, plain = Averaging(), Averaging(), nn.ModuleDict({"model": network()})
    start(model, part(saved, "model_ema"), ema_twins={"model": "model_ema"})
    assert_holds(model, saved.state_dict())
    assert start(plain, part(saved, "model_ema"), ema_twins={"model": "model_ema"})["unexpected"] == 0
    assert_holds(plain, part(saved, "model"))


@pytest.mark.parametrize("method", [None, "reinit_ema"])
def test_missing_ema_starts_at_the_loaded_weights(method):
    saved, model = Averaging(), Averaging()
    table = start(model, part(saved, "model"), ema_twins={"model": "model_ema"}, rebuild_ema=method)
    assert_holds(model, saved.state_dict())
    assert (table["missing"], model.rebuilds) == (0, 1 if method else 0)


def test_stored_ema_is_not_rebuilt():
    saved, model = Averaging(), Averaging()
    saved.model_ema.headbias += 1
    start(model, saved.state_dict(), ema_twins={"model": "model_ema"}, rebuild_ema="reinit_ema")
    assert_holds(model, saved.state_dict())


def test_own_function_sees_the_weights_and_the_model(tmp_path, monkeypatch):
    (tmp_path / "surgery.py").write_text(
        "def fit(weights, model):\n    return {'bias': weights['b'][: model.out_features]}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = nn.Linear(1, 2)
    start(model, {"b": torch.arange(5.0)}, transform="surgery.fit")
    assert model.bias.tolist() == [0, 1]


def test_tied_weight_stored_once_is_not_missing():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    assert start(model, {"0.weight": torch.ones(3, 2)})["missing"] == 0


def test_lazy_layer_takes_the_files_shape():
    saved, model = nn.Linear(5, 2), nn.LazyLinear(2)
    start(model, saved.state_dict())
    assert_holds(model, saved.state_dict())


def test_first_existing_file_is_taken_with_its_own_rules():
    entries = ["merged.bin", {"path": "base.safetensors", "rename": {"b": "bias"}}]
    init, model = Init.model_validate({"from": entries, "rename": {"w": "weight"}}), nn.Linear(1, 1)
    with pytest.raises(Refused, match=r"none of merged\.bin, base\.safetensors"):
        check_init(init)
    save_file({"w": torch.ones(1, 1), "b": torch.ones(1)}, "base.safetensors")
    load_init(model, init)
    assert (model.weight.item(), model.bias.item()) == (1, 1)
    torch.save({"w": torch.zeros(1, 1)}, "merged.bin")
    assert load_init(model, init).lines[0] == "Starting from merged.bin"
    assert model.weight.item() == 0


def test_mistyped_path_is_refused_and_never_replaced_by_another():
    torch.save({}, "stage1.ckpt")
    with pytest.raises(Refused, match=r"stag1\.ckpt does not exist\. Did you mean stage1\.ckpt"):
        check_init(Init.model_validate({"from": "stag1.ckpt"}))


def test_resume_freezes_without_the_file():
    model = network()
    init = Init.model_validate({"from": "gone.ckpt", "freeze": "body", "unfreeze": "*.1.bias"})
    assert freeze(model, init) == ["Frozen: 10 of 21 parameters"]
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert trained == ["body.1.bias", "head.weight", "head.bias"]
