import pytest
from omegaconf import OmegaConf
from support.configs import native, refusal, write

from unpause.config.interpolation import Interpolator, escaped
from unpause.config.text import dump_yaml

TREE = {"n": 3, "name": "a", "sizes": [4, {"deep": 5}], "net": {"width": 8, "same": "${.width}"}, "alias": "${net}"}


def resolved(tree):
    return Interpolator(tree, {}).resolve(tree)


def config_with(value, **variables):
    write("a.yaml", dump_yaml({"model": {"_target_": "my.Model", "x": value}, "vars": variables}))
    return "a.yaml"


@pytest.mark.parametrize(
    "text",
    [
        *["${n}", "${net}", "${name}-${n}/${sizes}", "${sizes.1.deep}", "${sizes[0]}", "${alias.same}", "${..n}"],
        *[r"\${n}", r"C:\\${name}", "$$ {n}", "${oc.select:nothing,7}", "${oc.select:net.width}", "${${.key}}"],
        *["${oc.env:UNSET_HERE,3}", "${oc.env:UNSET_HERE,null}", "${oc.decode:'[1, 2]'}", "${oc.dict.keys:net}"],
    ],
)
def test_interpolation_gives_what_omegaconf_gives(text):
    tree = {**TREE, "here": {"value": text, "key": "n"}}
    assert resolved(tree) == OmegaConf.to_container(OmegaConf.create(tree), resolve=True)


@pytest.mark.parametrize("text", ["${n}", r"a\${n}", r"\\${", "???", "${run:dir}/a", r"a\${run:dir}", "a\\"])
def test_escaped_text_resolves_to_itself(text):
    assert resolved(escaped({"key": text})) == {"key": text}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${eval:'2 * ${vars.n} if ${vars.n} < 4 else 0'}", 6),
        ("${eval:${div_up:10, ${vars.n}} * 2}", 8),
        ("${eval:'min(0.001, 1e-4)'}", 1e-4),
        ("${eval:'round(7 / 2) + 7 // 2 + 7 % 2 + max([1, 2]) ** 2'}", 12),
        ("${eval:'${vars.n} != 0 and not False'}", True),
        ("${eval:5}", 5),
    ],
)
def test_eval_does_arithmetic(text, value):
    assert native(config_with(text, n=3))["model"]["x"] == value


@pytest.mark.parametrize(
    "expression",
    [
        *['open("made", "w")', '__import__("os")', "(1).real", "rand()", "[x for x in [1]]", "lambda: 1", "min", "1 +"],
        *["9 ** 9 ** 9", "1 << 99999", '"a" * 99999999', '"%9999999999d" % 1', "round(5, -99999999)", "1 / 0"],
        *["(-1) ** 0.5", "-" * 1900 + "1"],
    ],
    ids=lambda expression: expression[:20],
)
def test_eval_refuses_all_else_and_names_the_key(expression):
    assert refusal(config_with(f"${{eval:'{expression}'}}")).startswith("a.yaml, line 3: model.x cannot be resolved")


def test_bad_value_is_refused_only_where_it_is_needed():
    variables = {"memory": "${eval:'open(1)'}", "open": "???", "good": 1}
    assert native(config_with(1, **variables))["vars"] == {"good": 1}
    assert "line 5: vars.memory cannot be resolved" in refusal(config_with("${eval:${vars.memory} + 1}", **variables))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${vars.widht}", "there is no key vars.widht. Did you mean vars.width?"),
        ("${model.x}", "refers to itself"),
        ("${model}", "refers to itself"),
        ("${vars.width", "is malformed"),
        ("${evl:1}", "Did you mean eval?"),
        ("${oc.env:UNSET_HERE}", "UNSET_HERE is not set"),
        ("${div_up:1}", "does not take the arguments"),
        ("???", "add model.x=VALUE"),
    ],
)
def test_bad_interpolation_is_refused_with_the_fix(text, expected):
    message = refusal(config_with(text, width=1))
    assert message.startswith("a.yaml, line 3: model.x") and expected in message


@pytest.mark.parametrize(
    "grow", [lambda before: before * 9, lambda before: [before] * 9, lambda before: [before], lambda before: before]
)
def test_interpolation_that_grows_without_bound_is_refused(grow):
    chain = {f"v{n}": grow(f"${{vars.v{n + 1}}}") for n in range(500)}
    message = refusal(config_with("${vars.v0}", **chain, v500="x"))
    assert "past the limit" in message or "too many nested" in message


def test_too_much_text_for_the_parser_is_refused():
    variables = {f"v{n}": "${oc.select:a}" + "x" * 9000 for n in range(6)}
    assert "past the limit of 50,000 characters" in refusal(config_with(1, **variables))


def test_loading_leaves_omegaconfs_resolvers_to_the_users_code():
    before = OmegaConf.has_resolver("div_up")
    assert native(config_with("${div_up:3,2}"))["model"]["x"] == 2
    assert OmegaConf.has_resolver("div_up") == before
