import numpy as np
import pytest

from jbayes.errors import DataError, JbayesError, MemoryLimitError

X, Y = np.array([0, 1, 2, 4, 8, 3, 5, 6.0]), np.array([3, 1, 4, 1, 5, 9, 2, 6.0])
TREES = ["ash", "oak", "elm", "oak", "elm", "oak", "elm", "oak"]
HEADER = "tree,x,y,z,year,id\n"
ROWS = [f"{TREES[k]},{X[k]},{Y[k]},{'NA' if k == 1 else k % 3},{9 + k % 2},n{k}\n" for k in range(8)]
TABLE = HEADER + "".join(ROWS)


def rows_of(data):
    return {reason: rows.tolist() for reason, rows in data.dropped.items()}


def test_all_formulas_get_the_rows_that_all_can_use(build):
    data = build(TABLE, "y ~ 1", "y ~ log(x)", "y ~ z")
    assert rows_of(data) == {"z is missing": [1], "log(x) is not finite": [0]}
    assert data.y.tolist() == Y[2:].tolist()
    assert [design.x.shape for design in data.designs] == [(6, 0), (6, 1), (6, 1)]
    np.testing.assert_allclose(data.designs[1].x[:, 0], np.log(X[2:]))


def test_a_value_that_is_not_finite_cannot_hide_in_a_comparison(build):
    assert rows_of(build(TABLE, "y ~ I(sqrt(x - 1) > 1)")) == {"sqrt(x - 1) is not finite": [0]}
    assert rows_of(build(TABLE.replace("8.0", "inf"), "y ~ x")) == {"x is not finite": [4]}
    assert rows_of(build(TABLE, "log(y - 1) ~ x")) == {"log(y - 1) is not finite": [1, 3]}


def test_transforms_learn_from_the_rows_used(build):
    data, logs = build(TABLE, "center(y) ~ scale(log(x))", "center(y) ~ z"), np.log(X[2:])
    np.testing.assert_allclose(data.designs[0].x[:, 0], (logs - logs.mean()) / logs.std(ddof=1))
    np.testing.assert_allclose(data.y, Y[2:] - Y[2:].mean())
    for term in ("poly(x, 2)", "bs(x, df=4)", "cr(x, df=3)", "cc(x, df=3)", "standardize(x)"):
        dropping, without = (build(t, f"y ~ {term}", "y ~ z") for t in (TABLE, TABLE.replace(ROWS[1], "")))
        np.testing.assert_array_equal(dropping.designs[0].x, without.designs[0].x)


def test_levels_vanish_with_their_rows(build):
    data = build(TABLE, "y ~ tree + log(x)")
    assert data.designs[0].names == ["tree[T.oak]", "log(x)"]
    assert data.notes == ["These levels of 'tree' occur only in dropped rows, and are left out: 'ash'."]


def test_the_baseline_does_not_depend_on_row_order(build):
    formula = "y ~ tree + C(year) + C(x > 2)"
    forward, backward = (build(HEADER + "".join(rows), formula).designs[0] for rows in (ROWS, ROWS[::-1]))
    assert forward.names == backward.names == ["tree[T.elm]", "tree[T.oak]", "C(year)[T.10]", "C(x > 2)[T.True]"]
    np.testing.assert_array_equal(forward.x, backward.x[::-1])


def test_a_chosen_baseline_interactions_and_no_intercept(build):
    chosen = build(TABLE, "y ~ C(tree, Treatment('oak'))").designs[0]
    assert chosen.x.tolist() == [[tree == "ash", tree == "elm"] for tree in TREES]
    data = build(TABLE, "y ~ 0 + tree:x")
    assert not data.intercept
    assert data.designs[0].x.T.tolist() == [(X * (np.array(TREES) == t)).tolist() for t in ("ash", "elm", "oak")]
    assert build(TABLE, "y ~ I(tree == 'oak')").designs[0].x[:, 0].tolist() == [tree == "oak" for tree in TREES]
    assert build(TABLE, "y ~ . - id - tree").designs[0].names == ["x", "z", "year"]
    assert build(TABLE.replace("NA", "broken"), "y ~ . - id - tree - z").dropped == {}


@pytest.mark.parametrize(
    "name",
    ["größe", "Sepal.Length", "class", "log", "C", "µm", "mass (g)", "a ~ b", "2020", "it's", "__import__('os')"],
)
def test_any_name_is_just_a_name(build, name):
    typed = name if name.replace(".", "").isalpha() else f"`{name}`"
    design = build(TABLE.replace(",x,", f",{name},"), f"y ~ {typed} + np.log({typed} + 1)").designs[0]
    assert design.names == [name, f"log({name} + 1)"]
    np.testing.assert_allclose(design.x.T, [X, np.log(X + 1)])


def test_categories_on_request(build):
    data = build(TABLE.replace(",10,", ",10+,"), "y ~ C(year)")
    assert data.designs[0].names == ["C(year)[T.9]"]
    assert "8 levels in 8 rows" in build(TABLE, "y ~ C(id)").notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        (["y ~ x", "log(y) ~ x"], "different responses"),
        (["y ~ x", "z ~ x"], "different responses"),
        (["y ~ x", "y ~ x - 1"], "differ in having an intercept"),
        (["y ~ x + z", "y ~ z+x"], "one model"),
        (["y ~ x + log(y)"], "from itself"),
        (["y ~ tre"], "no column 'tre'. Did you mean 'tree'"),
        (["y ~ lgo(x)"], "Did you mean 'log'"),
        (["y ~ id"], r"8 levels in 8 rows.*C\(id\)"),
        (["tree ~ x"], "must be one column of numbers"),
        (["C(year) ~ x"], "must be one column of numbers"),
        (["y + z ~ x"], "one response"),
        (["~ x"], "needs a response"),
        (["y ~ x | tree"], r"no \|"),
        (["y ~ (x"], "is not a formula"),
        (["y ~ x +"], "is not a formula"),
        (["y ~ x z"], "is not a formula"),
        (["y ~ x^2"], "is no power"),
        (["y ~ x + x**2"], "is no power"),
        (["y ~ I(x^2)"], r"written \*\*"),
        (["y ~ 2:x"], "names no column"),
        (["y ~ log(tree)"], "'tree' holds categories"),
        (["y ~ scale(tree)"], "'tree' holds categories"),
        (["y ~ C(tree, Treatment('yew'))"], "yew"),
        (["y ~ C(tree, levels=['oak'])"], "not supported"),
        (["y ~ log(center(x))"], "not finite in 4 of the rows"),
        (["y ~ log(-x)"], r"0 of 8 rows can be used.*log\(-x\) is not finite in 8"),
        (["I(0 * y) ~ x"], "nothing to explain"),
        (["y ~ open('a')"], "not a function of formulas"),
        (["y ~ I(x[0])"], "is not allowed"),
    ],
)
def test_refusals(build, formulas, message):
    with pytest.raises(JbayesError, match=message):
        build(TABLE, *formulas)


def test_a_name_without_its_backticks(build):
    with pytest.raises(DataError, match="Did you mean `tree kind`"):
        build(TABLE.replace("tree", "tree kind"), "y ~ tree kind")
    with pytest.raises(DataError, match="Did you mean `Tree Kind`"):
        build(TABLE.replace("tree", "Tree Kind"), "y ~ tree_kind")
    with pytest.raises(JbayesError, match=r"write `x \(m\)`"):
        build(TABLE.replace(",x,", ",x (m),"), "y ~ x (m)")


def test_columns_that_the_data_cannot_tell_apart_are_noted(build):
    assert "combinations of others" in build(TABLE, "y ~ x + I(2 * x + 1)").notes[0]
    assert "I(x > 99) is the same in every row" in build(TABLE, "y ~ I(x > 99)").notes[0]
    assert "has one level" in build(TABLE, "y ~ C(x > 99)").notes[0]
    assert build(TABLE, "y ~ I(x + 1e12) + I(1e-12 * year)").notes == []


def test_a_huge_design_is_refused(build):
    content = "a,b,c,y\n" + "".join(f"a{k % 2000},b{k % 2001},c{k % 2003},{k % 7}\n" for k in range(5000))
    with pytest.raises(MemoryLimitError, match="fewer levels"):
        build(content, "y ~ a:b:c")
