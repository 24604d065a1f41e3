"""Fitted encodings of a node table's columns, which apply to other nodes too."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from jaxgcl.serialization.records import Record
from jaxgcl.tables import arrays, parsing
from jaxgcl.tables.arrays import TEXT, Values, factorize, is_nonempty, to_mask, to_text
from jaxgcl.tables.parsing import Decimal
from jaxgcl.tables.table import Table

Kind = Literal["number", "date", "category", "text", "list", "vector", "ids"]
_MAX_VOCABULARY_SIZE = 20_000  # Words or categories per column. The most frequent are kept.
_QUANTILES = np.array([0.05, 0.5, 0.95])
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, in which spaces do not set single words apart.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"

type Block = np.ndarray | sp.coo_array


class Tokens(NamedTuple):
    """The distinct pairs of a row and a token, as an index in `vocabulary`, with their counts."""

    rows: np.ndarray
    codes: np.ndarray
    counts: np.ndarray
    vocabulary: pa.Array


class Column(Record, eq=True):
    """How one column becomes features.

    Attributes:
        name: The column.
        kind: Its encoding.
        values: The categories, words, items or feature ids.
        median: Fills empty cells. It is subtracted before float32 can lose digits.
        form: A number's unit; whether a date has the "day" or the "month" first; the separators in
            a list or a vector; or for text, "scripts" to split any script and "" to take `\\w+`.
        decimal: A number's decimal mark.
        width: A vector's length.
        flagged: Whether one more feature says that the cell was empty.
        usual: Statistics of the training table, for `describe_drift`: the fraction of empty cells,
            that of unknown values, and the 5%, 50% and 95% quantiles.
    """

    name: str
    kind: Kind
    values: tuple[str, ...] = ()
    median: float = 0
    form: str = ""
    decimal: Decimal | None = None
    width: int = 0
    flagged: bool = False
    usual: tuple[float, ...] = ()

    def fit(self, table: Table, missing: Sequence[str]) -> tuple[Column, Block]:
        """Measure a table, given the name, kind and form. Return the encoding and the features."""
        fitted, x, is_empty = self._parse_column(table, self.name, missing)
        return fitted.fit_content(x, is_empty)

    def fit_content(self, x: Block | Tokens, is_empty: np.ndarray) -> tuple[Column, Block]:
        """Do the part of `fit` that follows parsing."""
        fields: dict[str, Any] = {"flagged": bool(is_empty.any()) and self.kind != "ids"}
        if isinstance(x, Tokens):
            words = x.vocabulary.to_numpy(False)
            counts = np.bincount(x.codes, minlength=len(words))
            if self.kind in ("text", "list"):
                counts *= (counts > 1) & (counts < len(is_empty))
            order = np.lexsort((np.argsort(np.argsort(words)), -counts))[: np.count_nonzero(counts)]
            order = order if self.kind == "ids" else order[:_MAX_VOCABULARY_SIZE]
            fields["values"] = tuple(sorted(words[order]))
        elif x.ndim == 1 and len(numbers := x[~is_empty]):
            numbers.partition(middle := (len(numbers) - 1) // 2)
            fields["median"] = float(numbers[middle])
        features, statistics = (fitted := self.replace(**fields))._encode_column(x, is_empty)
        return fitted.replace(usual=statistics), features

    def apply(self, table: Table, missing: Sequence[str]) -> tuple[Block, str | None]:
        """Encode a table, finding the column by name. Return features, and a note on any drift."""
        name = table.require_column(self.name, "the model's features")
        features, statistics = self._encode_column(*self._parse_column(table, name, missing)[1:])
        drift = describe_drift(self.usual, statistics) if len(table) >= 5 else None
        return features, drift and f"Column {self.name!r} has drifted: {drift}."

    @property
    def num_features(self) -> int:
        """The number of features that the column gives."""
        return (len(self.values) or self.width or 1) + self.flagged

    def describe(self) -> str:
        """Say in a few words how the column is used."""
        nouns = {"category": "categories", "text": "words", "list": "items", "ids": "feature ids"}
        if self.kind == "vector":
            return f"vector, {self.width:,} numbers"
        return f"{self.kind}, {len(self.values):,} {nouns[self.kind]}" if self.values else self.kind

    def _parse_column(
        self, table: Table, name: str, missing: Sequence[str]
    ) -> tuple[Column, Block | Tokens, np.ndarray]:
        """Return this record with what parsing inferred, the content, and a mask of empty cells."""
        if self.kind == "number":
            x = parsing.parse_numbers(table, name, self.decimal, missing, self.form)
            return self, x, np.isnan(x)
        if self.kind == "date":
            x, order = parsing.parse_days(table, name, missing, self.form)
            return self.replace(form=order), x, np.isnan(x)
        if self.kind == "vector":
            vectors, is_empty = self._parse_vectors(table, name, missing)
            return self.replace(width=vectors.shape[1]), vectors, is_empty
        if self.kind in ("list", "ids"):
            items, rows = parsing.split_items(table.columns[name], self.form)
            items = to_text(items) if self.kind == "ids" else parsing.fold_case(to_text(items))
            return self, _count_tokens(items, rows), np.bincount(rows, minlength=len(table)) == 0
        text = parsing.fold_case(table.get_text(name))
        is_empty = arrays.is_in(text, ["", *map(str.lower, missing)])
        text, rows = text.filter(~is_empty), np.flatnonzero(~is_empty)
        if self.kind == "text":
            text, indices = self._split_words(arrays.combine_chunks(text))
            rows = rows[indices]
        return self, _count_tokens(text, rows), is_empty

    def _split_words(self, text: pa.Array) -> tuple[pa.Array, np.ndarray]:
        if self.form:
            text = pc.replace_substring_regex(text, f"[{UNSPACED}]+", r" \0 ")
        lists = pc.split_pattern_regex(text, r"[^\pL\pN\pM_]+" if self.form else r"[^\pL\pN_]+")
        words, rows = pc.list_flatten(lists), pc.list_parent_indices(lists).to_numpy()
        is_run = to_mask(pc.match_substring_regex(words, f"^[{UNSPACED}]{{3}}")) & bool(self.form)
        is_word = ~is_run & is_nonempty(words)
        bigrams = [re.findall("(?=(..))", run) for run in words.filter(is_run).to_pylist()]
        rows = np.r_[rows[is_word], np.repeat(rows[is_run], list(map(len, bigrams)))]
        tokens = [words.filter(is_word), pa.array(list(itertools.chain(*bigrams)), TEXT)]
        return pa.concat_arrays(tokens), rows.astype(int)

    def _parse_vectors(
        self, table: Table, name: str, missing: Sequence[str]
    ) -> tuple[Block, np.ndarray]:
        sizes, indices, values = _split_sparse_vectors(table.columns[name], missing)
        items, rows = parsing.split_items(values, self.form)
        counts = np.bincount(rows, minlength=len(table))
        is_sparse = to_mask(indices.is_valid())
        positions, position_rows = parsing.split_items(indices, self.form)
        positions = positions.cast(pa.int64()).to_numpy()
        max_size = max(positions.max(initial=-1) + 1, self.width)
        sizes = np.where(is_sparse, sizes.fill_null(max_size), counts)
        lengths, frequencies = np.unique(sizes[sizes > 0], return_counts=True)
        width = self.width or (int(lengths[frequencies.argmax()]) if len(lengths) else 0)
        is_invalid = is_sparse & (np.bincount(position_rows, minlength=len(table)) != counts)
        is_invalid[position_rows[(positions < 0) | (positions >= width)]] = True
        is_invalid |= (sizes > 0) & (sizes != width)
        parsing.check_cells(table, name, is_invalid, f"is not a vector of {width} numbers.")
        if arrays.is_numeric(items):
            numbers = items.cast(pa.float32(), safe=False).fill_null(0).to_numpy(False)
        if not arrays.is_numeric(items) or np.isinf(numbers).any():
            items = pc.replace_substring(to_text(items), ",", ".")
            flat = Table({name: items}, table.line_numbers[rows], table.files)
            numbers = np.nan_to_num(parsing.parse_numbers(flat, name, "."))
        if not is_sparse.any():
            x = np.zeros((len(table), width), np.float32)
            x[counts > 0] = numbers.reshape(np.count_nonzero(counts), width)
            return x, counts == 0
        columns = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        columns[is_sparse[rows]] = positions
        return sp.coo_array((numbers, (rows, columns)), (len(table), width)), sizes == 0

    def _encode_column(
        self, x: Block | Tokens, is_empty: np.ndarray
    ) -> tuple[Block, tuple[float, ...]]:
        unknown_fraction, quantiles = 0.0, list[float]()
        if isinstance(x, Tokens):
            indices = pc.index_in(x.vocabulary, pa.array(self.values, TEXT)).fill_null(-1)
            columns = indices.to_numpy()[x.codes]
            is_known = columns >= 0
            entries = np.ones(is_known.sum(), np.float32), (x.rows[is_known], columns[is_known])
            features = sp.coo_array(entries, (len(is_empty), len(self.values)))
            unknown_fraction = float(x.counts[~is_known].sum() / max(x.counts.sum(), 1))
        else:
            features = (
                x
                if x.ndim == 2
                else np.where(is_empty, 0, x - self.median).astype(np.float32)[:, None]
            )
            if self.kind != "date" and not is_empty.all():  # Dates are expected to drift.
                quantiles = compute_quantiles(x, np.flatnonzero(~is_empty))
        features = stack_blocks([features, is_empty[:, None]]) if self.flagged else features
        return features, (arrays.compute_fraction(is_empty), unknown_fraction, *quantiles)


class Columns(Record, eq=True):
    """The encodings that made a graph's features. A model keeps them, to apply to other tables."""

    encodings: tuple[Column, ...]

    def apply(
        self, table: Table, missing: Sequence[str] = (), decimal: Decimal | None = None
    ) -> tuple[Block, list[str]]:
        """Encode a node table. Return the features, and a note on each column that has drifted."""
        fields = {  # A model of format 2 may use the fields of a sparse vector as columns.
            f"{name}.{field}": child
            for name, values in table.columns.items()
            if pa.types.is_struct(values.type)
            for field, child in zip(values.type.names, values.flatten(), strict=True)
        }
        table = dataclasses.replace(table, columns=fields | table.columns)
        columns = (column.replace(decimal=decimal or column.decimal) for column in self.encodings)
        blocks, notes = zip(*(column.apply(table, missing) for column in columns), strict=True)
        return stack_blocks(blocks), list(filter(None, notes))


def describe_drift(reference: Sequence[float], current: Sequence[float]) -> str | None:
    """Say how statistics, in the form of `Column.usual`, are far from those in training."""
    if not reference:
        return None
    (old_empty, old_unknown, *old), (new_empty, new_unknown, *new) = reference, current
    if new_empty > old_empty + 0.3:
        return f"{new_empty:.0%} of its cells are empty, against {old_empty:.0%} in training"
    if new_unknown > old_unknown + 0.3:
        return f"{new_unknown:.0%} of its values were not seen in training"
    if old and new:
        spans = old[2] - old[0], new[2] - new[0]
        is_shifted = not old[0] <= new[1] <= old[2] and not new[0] <= old[1] <= new[2]
        if is_shifted or (min(spans) > 0 and max(spans) > 8 * min(spans)):
            return (
                f"it runs from {new[0]:.4g} to {new[2]:.4g}, "
                f"against {old[0]:.4g} to {old[2]:.4g} in training"
            )
    return None


def compute_quantiles(x: Block, rows: np.ndarray | range) -> list[float]:
    """Return `_QUANTILES` of the given `rows` of a vector, or of their norms in a matrix."""
    if x.ndim == 2:
        sample = (sp.csr_array(x) if sp.issparse(x) else x)[rows[:: len(rows) // 10_000 + 1]]
        norms = np.sqrt((sample.astype(float) ** 2).sum(1))
        # Rounded, or rows of unit norm would differ from each other by their last digits.
        x = np.array([float(f"{norm:.3g}") for norm in norms])
    else:
        x = x[rows]
    x.sort()
    fractions, lower = np.modf(_QUANTILES * (len(x) - 1))
    below, above = (x.take(lower.astype(int) + offset, mode="clip") for offset in (0, 1))
    return (below + fractions * (above - below)).tolist()


def stack_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate matrices horizontally. The result is sparse if most of its columns are."""
    widths = np.array([block.shape[1] for block in blocks])
    if widths @ list(map(sp.issparse, blocks)) <= widths.sum() / 2:
        result = np.empty((blocks[0].shape[0], widths.sum()), np.float32, order="F")
        for block, part in zip(blocks, np.split(result, widths.cumsum()[:-1], 1), strict=True):
            part[:] = block if isinstance(block, np.ndarray) else block.toarray()
        return np.ascontiguousarray(result)
    groups = ((sparse, list(group)) for sparse, group in itertools.groupby(blocks, sp.issparse))
    merged = (x for sparse, group in groups for x in (group if sparse else [stack_blocks(group)]))
    return sp.hstack([sp.coo_array(x, dtype=np.float32) for x in merged])


def _count_tokens(tokens: Values, rows: np.ndarray) -> Tokens:
    codes, vocabulary = factorize(tokens)
    pairs, counts = np.unique(rows.astype(np.int64) << 32 | codes, return_counts=True)
    return Tokens(pairs >> 32, pairs & 0xFFFFFFFF, counts, vocabulary)


def _split_sparse_vectors(values: Values, missing: Sequence[str]) -> Sequence[Values]:
    """Return the sizes, indices and values of vectors. A dense one has a null size and indices."""
    if pa.types.is_struct(values.type):
        return values.flatten()
    if arrays.is_list(values):
        return pa.nulls(len(values), pa.int64()), pa.nulls(len(values), TEXT), values
    text, pattern = to_text(values), f"^{arrays.SPARSE_VECTOR_FORMAT}"
    sizes, indices = pc.extract_regex(text, pattern).flatten()
    text = pc.if_else(parsing.is_missing(text, missing), None, text)
    return sizes.cast(pa.int64()), indices, pc.replace_substring_regex(text, pattern, "")
