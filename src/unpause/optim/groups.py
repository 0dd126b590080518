"""Parameter groups: no decay where it does harm, a parameter's own settings, and layer decay, all at once."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from pytorch_lightning.utilities import rank_zero_only
from torch import nn

from unpause import terminal
from unpause.errors import did_you_mean

Group = dict[str, Any]


def parameter_groups(
    module: nn.Module,
    *,
    lr: float,
    weight_decay: float = 0.0,
    layer_decay: float = 1.0,
    layers: Iterable[nn.Module] | None = None,
    no_decay: Iterable[str] = (),
    show: bool = False,
) -> list[Group]:
    """The module's trainable parameters, in groups for any torch optimizer.

    Biases, norms, embeddings and the names in `no_decay` (with `*` for any text) get no weight decay. A parameter's
    `_optim` dict overrides its settings. The rate of `layers[i]` is then multiplied by `layer_decay ** (last - i)`.
    Other parameters count as the first layer if they are registered before it, and else as the last.
    """
    exempt = _undecayed(module, [no_decay] if isinstance(no_decay, str) else list(no_decay))
    scales = _layer_scales(module, list(layers or ()), layer_decay)
    groups: list[tuple[Group, dict[str, nn.Parameter]]] = []
    known: dict[Any, dict[str, nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        own = getattr(parameter, "_optim", {})
        settings = {"lr": lr, "weight_decay": 0.0 if parameter in exempt else weight_decay, **own}
        settings["lr"] = settings["lr"] * scales.get(parameter, 1.0)
        # By kind, not by value: a changed rate or decay must leave the groups as a checkpoint has them.
        kind = (parameter in exempt, scales.get(parameter), repr(sorted(own.items())))
        if kind not in known:
            known[kind] = {}
            groups.append((settings, known[kind]))
        known[kind][name] = parameter
    if show:
        _print_table(groups)
    return [{"params": list(members.values()), **settings} for settings, members in groups]


def _undecayed(module: nn.Module, patterns: list[str]) -> set[nn.Parameter]:
    exempt = set()
    for child in module.modules():
        # Norms are known by name, since most libraries define their own: LlamaRMSNorm, LayerNorm2d.
        is_norm = any(_is_norm_name(kind.__name__) for kind in type(child).__mro__)
        whole = isinstance(child, nn.Embedding | nn.EmbeddingBag) or is_norm
        for name, parameter in child.named_parameters(recurse=False):
            if whole or "bias" in name.split("_") or getattr(parameter, "_no_weight_decay", False):
                exempt.add(parameter)
    named = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matched = [value for name, value in named.items() if fnmatchcase(f"{name}.", f"{pattern}.*")]
        if not matched:
            hint = did_you_mean(pattern, named)[:300]
            raise ValueError(f"no_decay: {pattern!r} matches no parameter.{hint}")
        exempt.update(matched)
    return exempt


def _is_norm_name(name: str) -> bool:
    # A weight-normalised layer, such as WeightNormConv1d or NormLinear, is not a norm.
    return name.rstrip("0123456789d").endswith(("Norm", "Normalization"))


def _layer_scales(module: nn.Module, layers: list[nn.Module], decay: float) -> dict[nn.Parameter, float]:
    if not 0 < decay <= 1:
        raise ValueError(f"layer_decay must be above 0 and at most 1, not {decay}")
    if decay == 1:
        return {}
    depths = {parameter: depth for depth, layer in enumerate(layers) for parameter in layer.parameters()}
    if not depths or not set(depths) <= set(module.parameters()):
        raise ValueError("layer_decay needs `layers`: the module's own blocks in order, such as model.blocks")
    last = len(layers) - 1
    scales, outside = {}, 0
    for parameter in module.parameters():
        if parameter in depths:
            outside = last
        scales[parameter] = decay ** (last - depths.get(parameter, outside))
    return scales


@rank_zero_only
def _print_table(groups: list[tuple[Group, dict[str, nn.Parameter]]]) -> None:
    keys = list(dict.fromkeys(key for settings, _ in groups for key in settings))
    rows = [["group", *keys, "size", "parameters"]]
    for index, (settings, members) in enumerate(groups):
        values = [settings.get(key, "-") for key in keys]
        cells = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]
        size = terminal.format_count(sum(parameter.numel() for parameter in members.values()))
        rows.append([str(index), *cells, size, terminal.name_some(list(members), 2)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        terminal.say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
