import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.samples.where import Condition, check_columns, conditions, matches

TABLE = pa.table(
    {
        "id": ["a", "b", "c", "d"],
        "label": ["1", "cat", "cat", None],
        "Label": ["x", "y", "x", "y"],
        "score": ["10", " 9 ", "", "2.5"],
        "floor": ["9", "10", "1", "N/A"],
        "sku": ["007", "7", "070", ""],
        "price": ["0,5", "12,25", "3", ""],
        "safe": ["true", "FALSE", "", "1"],
        "taken at": ["2020-01-02", "2021-05-01", "", "2019-12-31"],
        "big": ["9007199254740993", "9007199254740992", "", "1"],
        "sharpness": pa.array([0.2, float("nan"), None, 0.7], pa.float32()),
        "labels": [["cat", "dog"], [], None, ["dog"]],
        "exif": [{"iso": 100}, {"iso": 800}, None, {"iso": 200}],
        "size": ["5 kg", "6", "7", "8"],
    }
)


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("score > 9", "a"),
        ("score > '9'", "a"),
        ("score > -1", "abd"),
        ("SCORE BETWEEN 2 AND 9", "bd"),
        ("score IN (9, 10)", "ab"),
        ("score > floor", "a"),
        ("round(score) * 2 >= 18", "ab"),
        ("coalesce(score, 0) < 3", "cd"),
        ("greatest(score, floor) = 10", "ab"),
        ("score::DOUBLE > floor", "a"),
        ("score IS NULL", "c"),
        ("NOT score > 9", "bd"),
        ("sku = '007'", "a"),
        ("sku = 7", "ab"),
        ("sku = ''", "d"),
        ("sku IN ('007', '070') AND sku > 10", "c"),
        ("sku LIKE '0%'", "ac"),
        ("length(sku) = 3", "ac"),
        ("coalesce(sku, 'none') IN ('none', '007')", "ad"),
        ("price > 1.5", "bc"),
        ("safe", "ad"),
        ("NOT safe", "b"),
        ("safe = true AND score < 5", "d"),
        ("\"taken at\" >= '2020'", "ab"),
        ('year("taken at"::DATE) = 2020', "a"),
        ("date_part('year', \"taken at\"::DATE) = 2020", "a"),
        ("big = 9007199254740993", "a"),
        ("sharpness >= 0.2", "ad"),
        ("label = 1", "a"),
        ("label = 'cat' AND Label = 'x'", "c"),
        ("label IS NULL", "d"),
        ("CASE WHEN label = 'cat' THEN score ELSE floor END >= 9", "ab"),
        ("CASE WHEN score > 9 THEN label = '1' ELSE safe END", "ad"),
        ("list_contains(labels, 'dog')", "ad"),
        ("'dog' IN labels", "ad"),
        ("len([one FOR one IN labels IF one != 'dog']) > 0", "a"),
        ("exif.iso < 500 -- no noise", "ad"),
        ("score > (SELECT median(score) FROM samples)", "a"),
        ("score = (SELECT max(s.score) FROM samples s WHERE s.Label = samples.Label)", "ab"),
        ("row_number() OVER (PARTITION BY Label ORDER BY score DESC) = 1", "ab"),
        ("id IN (SELECT id FROM samples WHERE safe ORDER BY score DESC LIMIT 1)", "a"),
        ("id IN (SELECT id FROM samples ORDER BY floor DESC LIMIT 1)", "b"),
        ("id = arg_max(id, floor) OVER ()", "b"),
        ("floor > first_value(floor) OVER (ORDER BY id)", "b"),
        ("score IN [9, 10] AND sku IN ['007'] AND score = ANY([10])", "a"),
        ("true", "abcd"),
        ("NULL", ""),
    ],
)
def test_an_expression_chooses_its_rows(where, ids):
    assert "".join(TABLE["id"].filter(matches(TABLE, where)).to_pylist()) == ids
    assert matches(TABLE.slice(0, 0), where).shape == (0,)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.none() | st.integers(-999, 999) | st.floats(-1e20, 1e20)), st.integers(-99, 99))
def test_numbers_in_text_compare_as_the_numbers_do(values, bound):
    table = pa.table({"x": pa.array(["" if one is None else str(one) for one in values], pa.string())})
    assert matches(table, f"x > {bound}").tolist() == [one is not None and one > bound for one in values]


@pytest.mark.parametrize(
    ("where", "told"),
    [
        ("licence = 'cc0'", "'licence'.*id, label, Label, score"),
        ('label = "cat"', "single quotes"),
        ("size > 5", "'size'.*'5 kg'"),
        ("id > 5", "'id'.*'a'"),
        ("", "one SQL expression"),
        ("score >", "one SQL expression"),
        ("true; SELECT 1", "one SQL expression"),
        ("true) FROM samples WHERE (true", "one SQL expression"),
        ("true, false", "one SQL expression"),
        ("sharpness", "true or false"),
        ("score > avg(score)", "OVER"),
        ("unnest(labels) = 'dog'", "true or false"),
        ("random() < 0.5", "run to run"),
        ("now() > '2020-01-01'", "run to run"),
        ("id IN (SELECT id FROM samples USING SAMPLE 2)", "run to run"),
        ("id IN (SELECT id FROM 'ids.csv')", "only read FROM samples"),
        ("id IN (SELECT id FROM read_csv('ids.csv'))", "only read FROM samples"),
        ("id IN (SELECT id FROM TABLE_IN_PYTHON)", "only read FROM samples"),
        ("getenv('HOME') = id", "getenv"),
        ("COLUMNS(*) IS NULL", "name each column"),
    ],
)
def test_a_bad_expression_says_what_is_wrong(where, told):
    with pytest.raises(InputError, match=told):
        matches(TABLE, where)


def test_a_comma_is_read_only_where_the_column_shows_what_it_means():
    assert matches(pa.table({"x": ["1,200", "1,200,000", "950"]}), "x > 1000").tolist() == [True, True, False]
    with pytest.raises(InputError, match="'1,200'"):
        matches(pa.table({"x": ["1,200", "950"]}), "x > 1000")


def test_conditions_are_the_outermost_and_in_the_users_words():
    where = "é = 'a AND b' and n BETWEEN 1 AND 2 AND (brand OR x AND y)\nAND rank() OVER (ORDER BY n) < 3"
    assert conditions(where) == [
        Condition("é = 'a AND b'", ("é",), True),
        Condition("n BETWEEN 1 AND 2", ("n",), True),
        Condition("(brand OR x AND y)", ("brand", "x", "y"), True),
        Condition("rank() OVER (ORDER BY n) < 3", ("n",), False),
    ]
    assert conditions("a AND b OR c") == [Condition("a AND b OR c", ("a", "b", "c"), True)]
    assert [one.text for one in conditions("((a AND b))")] == ["a", "b"]


def test_the_conditions_together_are_the_expression():
    where = "(score > 1 AND safe) AND sku != '7'"
    masks = [matches(TABLE, one.text) for one in conditions(where)]
    assert len(masks) == 3
    assert np.array_equal(np.all(masks, axis=0), matches(TABLE, where))


def test_columns_are_checked_without_a_table():
    check_columns("Score > 1", ["score"])
    with pytest.raises(InputError, match=r"'scor'.*id, score"):
        check_columns("scor > 1", ["id", "score"])
