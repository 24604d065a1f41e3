"""Inferring what the columns of an edge table mean, or refusing with the argument to set."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from jaxgcl.tables import arrays, parsing
from jaxgcl.tables.arrays import Values, compute_fraction, is_in, is_nonempty, match_pattern
from jaxgcl.tables.formats.delimited import ADJACENCY_LIST_ADVICE
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.schema import EdgeLayout, Options
from jaxgcl.tables.table import Table, format_names, normalize_name
from jaxgcl.tables.times import is_time

ROLES = "source", "target", "weight", "time", "relation", "rating"
_NUMBER_ROLES = "weight", "rating"
_MAX_RELATIONS = 1000
_ATTRIBUTE_WORDS = names.WEIGHTS | names.TIMES | names.MEASURES | names.RATINGS
_DIRECTIONS = {"directed": True, "undirected": False, "mutual": False}
_BOOLEANS = {"true": True, "false": False}


def infer_layout(
    table: Table, options: Options, node_ids: Values, saved: EdgeLayout | None
) -> EdgeLayout:
    """Return the layout that `options` give, then `saved`, then the values, without node types."""
    sample, roles = table.sample_rows(), dict[str, Any]()
    for role in ROLES:
        name = getattr(options, role)
        if name is None and saved and role in ("weight", "relation"):
            name = getattr(saved, role) or ""
        elif name is None and saved and table.find_column(getattr(saved, role)):
            name = getattr(saved, role)
        if name is not None and (name or role not in ("source", "target")):
            roles[role] = table.require_column(name, f"the edges' `{role}`") if name else None
    feature_names = options.edge_features or (saved.features if saved else ())
    features = tuple(table.require_column(name, "`edge_features`") for name in feature_names)
    unused = [name for name in table.columns if name not in (*roles.values(), *features)]
    if not roles.keys() >= {"source", "target"}:
        roles["source"], roles["target"] = _infer_endpoints(sample, unused, roles, node_ids)
    endpoints = str(roles["source"]), str(roles["target"])
    if endpoints[0] == endpoints[1]:
        raise ValueError(f"`source` and `target` are both {endpoints[0]!r}. An edge has two ends.")
    unused = [name for name in unused if name not in endpoints]
    type_columns = tuple(filter(None, (_find_type_column(unused, name) for name in endpoints)))
    type_columns = type_columns if len(type_columns) == 2 and options.typed is not False else ()
    times = [name for name in unused if name not in type_columns and is_time(sample, name)]
    times.sort(key=lambda name: not names.has_word(name, names.TIMES))
    times = [name for name in times if name not in map(table.find_column, options.ignore)]
    roles.setdefault("time", next(iter(times), None))
    unused = [name for name in unused if name not in (*times, *type_columns)]
    if "rating" not in roles:
        columns = filter(None, (*unused, roles.get("weight")))
        roles["rating"] = next((name for name in columns if _is_rating(sample, name)), None)
    if "weight" not in roles:
        roles["weight"] = _infer_weight(table, sample, unused, endpoints)
    if "relation" not in roles:
        candidates = (name for name in unused if name not in map(roles.get, _NUMBER_ROLES))
        roles["relation"] = next((name for name in candidates if _is_relation(sample, name)), None)
    mark = options.decimal or (saved.decimal if saved else None)
    if roles["weight"] and not saved:
        parsing.check_currency(sample, roles["weight"])
    mark = mark or parsing.infer_decimal_mark(table, [*filter(None, map(roles.get, _NUMBER_ROLES))])
    return EdgeLayout(
        **roles, header=table.has_header, features=features, type_columns=type_columns, decimal=mark
    )


def read_directions(table: Table) -> dict[str, set[bool]]:
    """Map each column that states whether edges are directed, as Gephi's `Type`, to its values."""
    directions = {}
    for name in table.columns:
        if names.has_only(name, names.RELATIONS | {"direction", "directed"}):
            meanings = _DIRECTIONS | (_BOOLEANS if "directed" in name.lower() else {})
            words = pc.utf8_lower(pc.unique(table.get_text(name)))
            if is_in(words, ["", *meanings]).all():
                directions[name] = {meanings[word] for word in words.to_pylist() if word}
    return directions


def _infer_endpoints(
    sample: Table, unused: list[str], roles: dict[str, Any], node_ids: Values
) -> tuple[str, str]:
    """Find the two columns that hold node ids."""
    source, target = roles.get("source"), roles.get("target")
    fixed = {source, target} - {None}

    def order_pair(pair: Sequence[str]) -> tuple[str, str]:
        a, b = next(iter(names.list_endpoint_pairs(pair)), pair)
        return (b, a) if b == source or a == target else (a, b)

    for name in filter(names.is_endpoint, sample.skipped_types):
        sample.require_column(name, "an end of the edges, unless `source` and `target` are set")
    is_attribute = {name: names.has_only(name, _ATTRIBUTE_WORDS) for name in unused}
    columns = [name for name in sample.columns if name in fixed or is_attribute.get(name) is False]
    if len(columns) < 2:
        raise ValueError(
            f"{sample.name} needs two columns, one for each end of an edge, but has "
            f"{format_names(sample.columns)}. If two of those hold ids, set `source` and `target`."
        )
    if len(sample.columns) == 2 or (len(columns) == 2 and all(map(names.is_endpoint, columns))):
        return order_pair(columns)
    named = [pair for pair in names.list_endpoint_pairs(columns) if fixed <= set(pair)]
    if not named:
        _check_not_matrix(sample)
    candidates = (name for name in columns if len(columns) == 2 or _can_hold_ids(sample, name))
    ids = {
        name: pc.replace_substring_regex(pc.unique(sample.get_text(name)), r"\.0$", "")
        for name in itertools.islice(candidates, 50)
    }
    known = [name for name in ids if compute_fraction(is_in(ids[name], node_ids)) > 0.5]
    standard = [pair for pair in named if tuple(map(normalize_name, pair)) == ("source", "target")]
    named = [pair for pair in named if set(pair) <= ids.keys()] or standard
    if named := [pair for pair in named if set(pair) <= set(known)] or named:
        # A column `source` may say where a row came from, beside the endpoints `from` and `to`.
        overlapping = [(a, b) for a, b in named if len(named) > 1 and is_in(ids[a], ids[b]).any()]
        return order_pair(next((p for p in overlapping[:1] if p[1] == named[0][1]), named[0]))
    pairs = itertools.combinations(known if len(known) > 1 else ids, 2)
    overlaps = {
        (a, b): is_in(ids[a], ids[b]).sum() / max(len(ids[a]), len(ids[b]), 1)
        for a, b in pairs
        if fixed <= {a, b}
    }
    if pair := _select_pair(sample, columns, overlaps):
        return order_pair(pair)
    raise ValueError(
        f"{sample.name} does not show which two of its columns are the ends of an edge: "
        f"{format_names(columns)}. Set `source` and `target`. If one cell holds both, split it. "
        + ADJACENCY_LIST_ADVICE
        * (not sample.has_header)
    )


def _select_pair(
    sample: Table, columns: list[str], overlaps: dict[tuple[str, str], float]
) -> Sequence[str] | None:
    """Return the pair of columns that shares the most ids, or None if that is ambiguous."""
    max_overlap, leading = max(overlaps.values(), default=0), tuple(columns[:2])
    best: list[Any] = [pair for pair, overlap in overlaps.items() if overlap >= 0.6 * max_overlap]
    # An edge's own number differs in every row, and a node's seldom does.
    is_unique = {name: arrays.is_unique(sample.get_text(name)) for pair in best for name in pair}
    best = [pair for pair in best if not any(map(is_unique.get, pair))] or best
    if sample.has_header:
        best = [pair for pair in best if all(map(names.is_endpoint, pair))] or best
    elif leading in overlaps:  # Without names, the endpoints come first by convention.
        others = [pair for pair in best if pair != leading]
        is_triple = len(columns) == 3 and leading in best
        if len(sample) < 20 or not others or not max_overlap or is_triple:
            return leading
        if all(_is_integer(sample, name) for name in columns) and len(others) < 3:
            return None
    if len(sample) < 20:
        return best[0] if len(best) == 1 or leading in best else None
    if len(best) != 1:
        return None
    # Equal columns would make only self-loops. Unique and disjoint ones name edges, not nodes.
    is_copy = sample.get_text(best[0][0]).equals(sample.get_text(best[0][1]))
    is_matching = all(is_unique[name] and not names.is_endpoint(name) for name in best[0])
    return None if is_copy or (is_matching and not max_overlap and columns[2:]) else best[0]


def _can_hold_ids(sample: Table, name: str) -> bool:
    if sample.has_header and (names.is_row_number(name) or names.has_only(name, names.RELATIONS)):
        return False
    text = sample.get_text(name)
    is_constant = len(pc.unique(text)) == 1 and len(text) >= 20
    is_sparse = compute_fraction(is_nonempty(text)) < 0.9
    if (is_constant or is_sparse) and not names.is_endpoint(name):  # Its gaps are refused later.
        return False
    is_fractional = compute_fraction(match_pattern(text, r"-?\d*[.,]\d*[1-9]\d*")) > 0.2
    return not (is_fractional or is_time(sample, name))


def _is_rating(sample: Table, name: str) -> bool:
    """Return whether a column holds numbers under a rating's name, or the signs -1 and 1."""
    text = pc.unique(sample.get_text(name))
    text = text.filter(~parsing.is_missing(text))
    if names.is_rating(name):
        return compute_fraction(match_pattern(text, f"{parsing.NUMBER}|(?i:true|false)")) == 1
    signs = set(pc.replace_substring_regex(text[:4], r"^\+|\.0$", "").to_pylist())
    return sample.has_header and signs - {"0"} == {"-1", "1"}


def _is_integer(sample: Table, name: str) -> bool:
    return bool(match_pattern(sample.get_text(name), r"(-?\d+)?").all())


def _is_relation(sample: Table, name: str) -> bool:
    text = sample.get_text(name)
    if sample.has_header or name in sample.partition_keys:
        vocabulary = names.RELATIONS | {"id", "name"}
        is_candidate = names.has_only(name, vocabulary) and not names.is_id(name)
    else:
        is_candidate = bool((is_nonempty(text) & ~match_pattern(text, parsing.NUMBER)).all())
    return is_candidate and 1 < len(pc.unique(text)) <= min(len(text) / 2, _MAX_RELATIONS)


def _find_type_column(unused: list[str], endpoint: str) -> str | None:
    side = "".join(word for word in names.split_words(endpoint) if word != "id")
    expected = f"{side}type", f"{side}kind", f"type{side}"
    return next((name for name in unused if normalize_name(name) in expected), None)


def _infer_weight(
    table: Table, sample: Table, unused: list[str], endpoints: tuple[str, str]
) -> str | None:
    if table.has_header:
        return next((name for name in unused if names.has_only(name, names.WEIGHTS)), None)
    numeric = []
    for name in filter(str.isdigit, unused):
        text = sample.get_text(name)
        text = text.filter(is_nonempty(text))
        is_node = np.any([is_in(text, sample.get_text(endpoint)) for endpoint in endpoints], 0)
        if len(text) < len(sample) and compute_fraction(is_node) > 0.5:
            has_cell = is_nonempty(table.get_text(name))
            location = table.locate_row((has_cell != has_cell[0]).argmax())
            raise ValueError(f"{location}, has another length. {ADJACENCY_LIST_ADVICE}")
        is_numeric = compute_fraction(match_pattern(text, parsing.NUMBER)) > 0.9
        numeric += [name] * (is_numeric and len(pc.unique(table.get_text(name))) > 1)
    if not numeric or (len(numeric) == 1 and not _is_integer(sample, numeric[0])):
        return next(iter(numeric), None)
    raise ValueError(
        f"{table.name} has no header to say whether column {numeric[0]} holds weights, "
        f"ratings, kinds of edge or times. Set `weight`, `rating`, `relation` or `time` to "
        f"{numeric[0]}, or `weight` to ''."
    )


def _check_not_matrix(sample: Table) -> None:
    columns: list[Any] = list(map(arrays.cast_numbers, list(sample.columns.values())[1:]))
    if any(column is None for column in columns):
        return
    row_count, width = (x := np.stack(columns, 1)).shape
    if not sample.has_header and compute_fraction(np.isnan(x[:, -1])) > 0.5 and width > 4:
        raise ValueError(f"{sample.name} has rows of many lengths. {ADJACENCY_LIST_ADVICE}")
    is_hollow = row_count <= width + 1 and not np.diagonal(x, width - row_count).any()
    is_square = abs(row_count - width) <= 2 and (width > 4 or is_hollow)
    if is_square or (width > 4 and np.mean(np.nan_to_num(x) == 0) > 0.5):
        raise ValueError(
            f"{sample.name} is an adjacency matrix, not a table of edges. Convert it with "
            "`pandas.read_csv(PATH, index_col=0).stack()`, or save it with `scipy.io.mmwrite`."
        )
