"""The filter language: one SQL expression over a table, run by a DuckDB that can reach nothing else.

DuckDB parses the expression into a tree. Each column in the tree is pointed at that column as text or as
numbers, by how it is used there, so `score > 9 AND sku = '007'` holds for a CSV, whose cells are all text.
"""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.cells import holds_numbers, is_text, to_booleans, to_numbers

_Node = dict[str, Any]
# None: numbers if the column holds nothing else. "present": text, with null for a blank.
_Use = Literal["number", "boolean", "text", "present"] | None
_PRECEDENCE: tuple[_Use, ...] = ("number", "boolean", "text", "present")

_TABLE = "samples"
_ROW = "row number"
_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "python_enable_replacements": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "threads": 1,  # with more, ties in a window and sums of floats vary
}
_EXAMPLE = """give one SQL condition, such as score > 0.5 AND "group" = 'a'"""
_NUMERIC = re.compile(r"INT(EGER)?$|^(FLOAT|DOUBLE|DECIMAL|NUMERIC|REAL)")
_LITERALS: dict[str, _Use] = {
    "STRING": "text",
    "INTEGER": "number",
    "NUMERIC": "number",
    "BOOLEAN": "boolean",
}
_ORDERINGS = re.compile("LESSTHAN|GREATERTHAN|BETWEEN")
# Their result has the type of their arguments.
_GENERIC_FUNCTIONS = {
    *("min", "max", "least", "greatest", "if", "nullif", "ifnull", "list_value", "unnest", "mode"),
    *("lag", "lead", "first", "last", "first_value", "last_value", "any_value"),
}
# Their second argument is a sort key.
_SORTED_BY = re.compile(r"arg_?(min|max)|(min|max)_by").match


class Condition(NamedTuple):
    """`columns` are spelt as in `text`. `row_wise` is false when a window or a subquery reads other rows."""

    text: str
    columns: tuple[str, ...]
    row_wise: bool


def conditions(where: str) -> list[Condition]:
    """The parts of the expression's outermost AND, in the user's words. Bad SQL is an InputError."""
    with _database(where) as database:
        return list(_split(database, where))


def resolve(name: str, columns: Iterable[str]) -> str | None:
    """The column that a name means: the one spelt so, else the first that differs only in case."""
    columns = list(columns)
    return name if name in columns else next((one for one in columns if one.lower() == name.lower()), None)


def check_columns(where: str, columns: Iterable[str]) -> None:
    """Raise InputError, with the right columns, if the expression names another."""
    columns = list(columns)
    for condition in conditions(where):
        for name in condition.columns:
            _column(name, columns)


def matches(table: pa.Table, where: str) -> np.ndarray:
    """A bool for each row: whether the expression is true of it. Null is false, and NaN is null."""
    answers = _evaluate(table, where, "boolean")
    if not (pa.types.is_boolean(answers.type) or answers.null_count == len(table)):
        raise _refused(where, "it is not true or false for each row")
    return np.asarray(answers.cast(pa.bool_()).fill_null(False))


def values(table: pa.Table, expression: str) -> pa.ChunkedArray:
    """The value of an expression of any type, for each row."""
    return _evaluate(table, expression, "present")


def _evaluate(table: pa.Table, where: str, use: _Use) -> pa.ChunkedArray:
    with _database(where) as database:
        views = _Views(table, _parse(database, where), use)
        query = _tree(database, f'SELECT "{_ROW}", NULL FROM {_TABLE}')
        query["statements"][0]["node"]["select_list"][1] = views.tree
        ((sql,),) = database.execute("SELECT json_deserialize_sql(?)", [json.dumps(query)]).fetchall()
        database.register(_TABLE, pa.table(views.columns))
        rows, answers = database.sql(sql).to_arrow_table().columns
    if not np.array_equal(np.sort(rows), np.arange(len(table))):
        raise _refused(where, "it is not true or false for each row")
    return answers.take(np.argsort(rows))


@contextmanager
def _database(where: str) -> Iterator[Any]:
    import duckdb

    try:
        with _opened(os.getpid()).cursor() as database:
            yield database
    except (duckdb.Error, UnicodeError, RecursionError) as error:
        aggregates = f'"{_ROW}" must appear' in str(error)
        problem = "an aggregate needs a window, as in avg(score) OVER ()" if aggregates else str(error)
        raise _refused(where, problem) from error


@functools.cache
def _opened(process: int) -> Any:
    """An empty database. What a cursor registers is its own, so threads share nothing."""
    import duckdb

    database = duckdb.connect(config=_SETTINGS)
    for setting in ("TimeZone = 'UTC'", "Calendar = 'gregorian'", "lock_configuration = true"):
        database.execute(f"SET GLOBAL {setting}").fetchall()
    return database


def _refused(where: str, problem: str) -> InputError:
    return InputError(f"`where` is {where!r}, but {problem.splitlines()[0].rstrip('.')}; {_EXAMPLE}.")


def _tree(database: Any, sql: str) -> _Node:
    tree: _Node = json.loads(database.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])
    return tree


def _parse(database: Any, where: str) -> _Node:
    # Text that parses both bare and in brackets has no room for a clause, an alias or a second statement.
    for sql in (f"SELECT ({where}\n)", f"SELECT {where}\n"):
        parsed = _tree(database, sql)
        if parsed.get("error"):
            raise _refused(where, f"it is not one SQL expression ({parsed['error_message'].splitlines()[0]})")
    tree, *more = parsed["statements"][0]["node"]["select_list"]
    if more or "\0" in where:
        raise _refused(where, "it is not one SQL expression")
    for node in _nodes(tree):
        if node.get("class") in ("STAR", "POSITIONAL_REFERENCE", "PARAMETER"):
            raise _refused(where, "it does not name each column that it reads")
        if node.get("type") in ("TABLE_FUNCTION", "SHOW_REF") or node.get("table_name", _TABLE) != _TABLE:
            raise _refused(where, f"a subquery can only read FROM {_TABLE}")
        if node.get("sample") or ((name := node.get("function_name")) and _function(name).varies):
            raise _refused(where, "its result would change from run to run (hash(id) is a steady stand-in)")
    assert isinstance(tree, dict)
    return tree


def _split(database: Any, where: str) -> Iterator[Condition]:
    import duckdb

    tree = _parse(database, where)
    if tree["type"] != "CONJUNCTION_AND":
        yield _condition(where, tree)
        return
    data = where.encode()
    tokens = [at for at, _ in duckdb.tokenize(where)]
    for end in (at for at in tokens if re.match(rb"(?i)and[^\w$\x80-\xff]", data[at : at + 4])):
        try:
            _parse(database, data[:end].decode())
        except InputError:
            continue  # this AND is inside brackets, a BETWEEN or a CASE
        yield from _split(database, data[:end].decode())
        yield from _split(database, data[end + len("and") :].decode())
        return
    if bracketed := re.fullmatch(r"(?s)\s*\((.*)\)\s*", where):
        yield from _split(database, bracketed[1])
    else:
        yield _condition(where, tree)


def _nodes(value: Any) -> Iterator[_Node]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _nodes(inner)


def _operands(value: Any) -> Iterator[_Node]:
    """The expressions directly inside a node."""
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict) and "class" in inner:
            yield inner
        elif isinstance(inner, dict | list):
            yield from _operands(inner)


def _references(node: _Node, bound: frozenset[str] = frozenset()) -> Iterator[tuple[_Node, int]]:
    """Each use of one of the table's columns, with the place of its name in `a.b.c`."""
    if node["class"] == "COLUMN_REF":
        names = node["column_names"]
        place = int(len(names) > 1 and names[0].lower() == _TABLE)
        if names[0].lower() not in bound:
            yield node, place
        elif len(names) > 1 and f"{names[0].lower()}." in bound:
            yield node, 1
    elif node["class"] == "LAMBDA":
        bound |= {one["column_names"][0].lower() for one in _nodes(node["lhs"]) if "column_names" in one}
    elif node["class"] == "SUBQUERY":
        tables = [one["alias"].lower() for one in _nodes(node) if "table_name" in one and one.get("alias")]
        bound |= {*tables, *(f"{alias}." for alias in tables)}
    for operand in _operands(node):
        yield from _references(operand, bound)


def _condition(text: str, tree: _Node) -> Condition:
    names = dict.fromkeys(node["column_names"][place] for node, place in _references(tree))
    row_wise = not any(node.get("class") in ("WINDOW", "SUBQUERY") for node in _nodes(tree))
    return Condition(text.strip(), tuple(names), row_wise)


def _column(name: str, columns: list[str]) -> str:
    if (found := resolve(name, columns)) is None:
        raise InputError(
            f"`where` names the column {name!r}, which the table lacks; "
            f"its columns are {', '.join(columns)}. "
            "Text goes in 'single quotes', and a column whose name has spaces in \"double quotes\"."
        )
    return found


class _Function(NamedTuple):
    takes: _Use
    gives: _Use
    varies: bool


@functools.cache
def _overloads() -> list[tuple[Any, ...]]:
    with _database("") as database:
        fields = "function_name, parameter_types[1], return_type, stability, macro_definition"
        return list(database.execute(f"SELECT {fields} FROM duckdb_functions()").fetchall())


@functools.cache
def _function(name: str) -> _Function:
    overloads = [row[1:] for row in _overloads() if row[0] == name.lower()]
    takes, gives, stabilities, macros = ({str(row[at]) for row in overloads} for at in range(4))
    # Functions of a time count as unstable for the time zone, which is fixed here.
    reads_times = name != "age" and any(re.match("TIME|DATE|INTERVAL", kind) for kind in takes)
    unstable = (
        stabilities - {"CONSISTENT", "None"} and not reads_times and not re.match("date|strf|make_", name)
    )
    varies = bool(unstable) or any(re.search(r"current_|now\(|random\(", macro) for macro in macros)
    if name == "median" or ("VARCHAR" not in takes and any(map(_NUMERIC.search, takes))):
        return _Function("number", "number" if any(map(_NUMERIC.search, gives | takes)) else None, varies)
    return _Function("text", "number" if gives and all(map(_NUMERIC.search, gives)) else "text", varies)


class _Views:
    """The columns that a tree reads, each as it is used there. The tree is changed to name them."""

    def __init__(self, table: pa.Table, tree: _Node, use: _Use) -> None:
        self.tree, self.columns = tree, {_ROW: pa.array(np.arange(len(table)))}
        self._table = table
        self._uses = {
            id(node): (_column(node["column_names"][place], table.column_names), place)
            for node, place in _references(tree)
        }
        self._visit(tree, use)

    def _visit(self, node: _Node, use: _Use) -> None:
        if id(node) in self._uses:
            name, place = self._uses[id(node)]
            node["column_names"][place] = self._view(name, use)
            return
        operands = list(_operands(node))
        if node["class"] == "SUBQUERY":
            compared = [*_selected(node), *filter(None, [node.get("child")])]
            use = (use if node["subquery_type"] == "SCALAR" else None) or self._common(compared)
        elif node["type"].startswith("COMPARE_"):
            if _ORDERINGS.search(node["type"]):
                self._unquote_numbers(operands)
            use = self._common(operands)
        elif node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
            use = "boolean"
        elif node.get("function_name") in ("contains", "list_contains"):  # `score IN [1, 2]` too
            use = "number" if self._common(operands) == "number" else "text"
        elif _is_generic(node):
            use = use or self._common(_results(node))
            use = "present" if use == "text" and node["type"] == "OPERATOR_COALESCE" else use
        else:
            use = _function(node["function_name"]).takes if "function_name" in node else "present"
        keys: dict[int, _Use] = {id(one): "text" for one in node.get("partitions", ())}
        keys |= {id(order["expression"]): None for one in _nodes(node) for order in one.get("orders", ())}
        if _SORTED_BY(node.get("function_name", "")):
            keys |= {id(one): None for one in list(_operands(node["arguments"]))[1:2]}
        if node["class"] == "SUBQUERY":
            keys[id(node["subquery"]["node"].get("where_clause"))] = "boolean"
        keys |= {id(one["when_expr"]): "boolean" for one in node.get("case_checks", ())}
        for operand in operands:
            self._visit(operand, keys.get(id(operand), use))

    def _unquote_numbers(self, operands: list[_Node]) -> None:
        """`score > '9'` is about numbers too, if the column holds numbers."""
        literals = [one["literal"] for one in operands if one["class"] == "CONSTANT"]
        if self._common([one for one in operands if one["class"] != "CONSTANT"]) is None:
            for literal in literals:
                if literal["kind"] == "STRING" and re.fullmatch(r"-?\d+(\.\d+)?", literal["text"]):
                    literal["kind"] = "NUMERIC"

    def _common(self, operands: list[_Node]) -> _Use:
        kinds = set(map(self._kind, operands))
        return next((kind for kind in _PRECEDENCE if kind in kinds), None)

    def _kind(self, node: _Node) -> _Use:
        """What a value makes of the columns that it is compared with."""
        if id(node) in self._uses:
            column = self._plain(self._uses[id(node)][0])
            if is_text(column.type):
                return None if holds_numbers(column) else "text"
            kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
            return "number" if any(is_kind(column.type) for is_kind in kinds) else "present"
        if node["class"] == "CONSTANT":
            return _LITERALS.get(node["literal"]["kind"])
        if node["class"] == "CAST":
            cast_to = json.dumps({key: value for key, value in node.items() if key != "child"}).upper()
            return "number" if any(map(_NUMERIC.search, re.findall(r'"(\w+)"', cast_to))) else "present"
        if node["class"] == "SUBQUERY":
            return self._common(_selected(node))
        if _is_generic(node):
            return self._common(_results(node))
        return _function(node["function_name"]).gives if "function_name" in node else "present"

    def _plain(self, name: str) -> pa.ChunkedArray:
        column = self._table[name]
        return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column

    def _view(self, name: str, use: _Use) -> str:
        column = self._plain(name)
        if pa.types.is_floating(column.type):
            column = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
            column = pc.if_else(pc.is_nan(column), None, column)  # DuckDB's NaN is above every number
        elif is_text(column.type) and (use == "number" or (use is None and holds_numbers(column))):
            column = to_numbers(column, name)
        elif is_text(column.type) and use == "boolean":
            column = to_booleans(column, name)
        elif is_text(column.type) and use == "present":
            column = column.cast(pa.string())
            column = pc.if_else(pc.equal(pc.utf8_trim_whitespace(column), ""), None, column)
        view = f"{name} ({len(self.columns)})"
        self.columns[view] = column
        return view


def _is_generic(node: _Node) -> bool:
    return (
        node["type"] in ("OPERATOR_COALESCE", "CASE_EXPR") or node.get("function_name") in _GENERIC_FUNCTIONS
    )


def _selected(subquery: _Node) -> list[_Node]:
    return list(subquery["subquery"]["node"].get("select_list", ()))


def _results(node: _Node) -> list[_Node]:
    """The operands that a generic node may return."""
    if node["class"] == "CASE":
        return [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
    return list(_operands(node.get("arguments") or node))
