"""What the name of a column suggests. Its values take precedence."""

import functools
import re
from collections.abc import Iterable

from jaxgcl.tables.table import TYPE_SUFFIX, normalize_name


def to_word_set(words: str) -> frozenset[str]:
    """Split `words` at spaces."""
    return frozenset(words.split())


SOURCES = to_word_set("source src from sender start head subject origin orig citing")
TARGETS = to_word_set("target tgt dst to receiver end tail object dest destination cited recipient")
# Words for one endpoint of an edge between nodes of one type: as such, or as seen from the other.
_SIDES = to_word_set("a b i j u v x y 0 1 2 left right first second row col column node vertex n")
_AMBIGUOUS = to_word_set("subject object origin destination")  # Endpoints, or else node types.
_PEERS = to_word_set(
    "friend neighbour neighbor follower followee followed following follows other related similar "
    "parent child predecessor successor"
)
_ROLES = to_word_set(
    "payer payee buyer seller caller callee manager employee supervisor mentor mentee lender "
    "borrower winner loser referrer partner contact creditor debtor beneficiary originator"
)
_IDS = to_word_set("id ids uuid guid key no nr num number code idx index name")
_CODES = to_word_set("id uuid guid zip zipcode postcode postalcode phone telephone")
_NODE_TYPES = to_word_set(
    "user item customer product account author paper movie person page gene protein member shop"
)
_ENDPOINTS = SOURCES | TARGETS | _PEERS | _ROLES | _NODE_TYPES
WEIGHTS = to_word_set("weight weights")
TIMES = to_word_set("time timestamp ts date datetime day created started when")
RATINGS = to_word_set(
    "rating ratings rated star stars overall score sign vote like liked polarity sentiment thumb "
    "thumbs trust opinion feedback recommended"
)
RELATIONS = to_word_set("relation rel relationship predicate type kind interaction")
MEASURES = to_word_set(
    "amount value count counts rating score price quantity qty total sum distance duration cost "
    "age views clicks sales revenue income minutes seconds days length frequency plays"
)
GROUPS = _CODES | to_word_set("class category label type code group cluster community segment")


@functools.lru_cache(2**14)
def split_words(name: str) -> tuple[str, ...]:
    """Split `userId`, `user_id:token`, `:START_ID(User)` or `node1` into words in lower case."""
    name = TYPE_SUFFIX.sub("", re.sub(r"\.\d+$", "", name))
    words: list[str] = []
    for word in re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)", " ", name)):
        stem = (word := word.casefold()).removesuffix("id")
        is_compound = stem != word and len(stem) > 1 and (stem in _ENDPOINTS or stem in _SIDES)
        words += (stem, "id") if is_compound else (word,)
    return tuple(words)


def get_declared_kind(name: str) -> str | None:
    """Return what a type suffix declares: "token", "number", "list" or "vector"."""
    if not (suffix := TYPE_SUFFIX.search(name)):
        return None
    if suffix[1].lower() in ("token", "string"):
        return "list" if suffix[2] else "token"
    if suffix[1].lower() in ("float", "double"):
        return "vector" if suffix[2] else "number"
    return None


def has_word(name: str, vocabulary: frozenset[str]) -> bool:
    """Return whether a word of `name` is in `vocabulary`."""
    return not vocabulary.isdisjoint(split_words(name))


def has_only(name: str, vocabulary: frozenset[str]) -> bool:
    """Return whether `name` has no words outside `vocabulary`, apart from those of `edge_…`."""
    others = set(split_words(name)) - vocabulary
    return has_word(name, vocabulary) and others <= {"edge", "link", "int", "float"}


def is_rating(name: str) -> bool:
    """Return whether `name` is that of a column of opinions, and not of counts of them."""
    qualifiers = to_word_set("review user customer value given is up")
    return has_word(name, RATINGS) and has_only(name, RATINGS | qualifiers)


def is_row_number(name: str) -> bool:
    """Return whether `name` is that of a column of row numbers."""
    pattern = r"index|idx|unnamed\d+|level\d|(edge|row)(id|number)"
    return bool(re.fullmatch(pattern, normalize_name(name)))


@functools.lru_cache(2**14)
def is_code(name: str) -> bool:
    """Return whether a column's digits are no quantity."""
    has_suffix = re.search(r"(zip|post|postal)code$|phonenumber$", normalize_name(name))
    return is_row_number(name) or bool(has_suffix) or not _CODES.isdisjoint(split_words(name)[-1:])


def is_key(name: str) -> bool:
    """Return whether `name` ends in a word for a key, as `product_code` does."""
    return not (_IDS | {"ref", "fk", "pk"}).isdisjoint(split_words(name)[-1:])


def is_reference(name: str) -> bool:
    """Return whether `name` is that of a role that some row of a table plays, as `buyer_id` is."""
    roles = (
        _ROLES | _PEERS | to_word_set("source target sender receiver recipient from to owner by")
    )
    return has_word(name, roles) and not has_word(name, MEASURES | TIMES)


def is_id(name: str) -> bool:
    """Return whether `name` is a common one for a node table's ids."""
    return normalize_name(name) in ("id", "nodeid", "node", "vertex") or ":id" in name.casefold()


def is_endpoint(name: str) -> bool:
    """Return whether `name` consists of words that name the endpoints of edges."""
    vocabulary = _ENDPOINTS | _CODES | {"node", "vertex"}
    return has_word(name, vocabulary) and set(split_words(name)) <= vocabulary | _SIDES | _IDS


def list_endpoint_pairs(names: Iterable[str]) -> list[tuple[str, str]]:
    """List the columns whose names make a source and a target, the likeliest first."""
    sides: tuple[list[str], list[str]] = ([], [])
    for name in names:
        number = re.fullmatch(r"(?:id|node|vertex)([12])(?:id)?", normalize_name(name))
        is_attribute = has_word(name, TIMES | RELATIONS | MEASURES | {"port", "label"})
        if (has_word(name, SOURCES) != has_word(name, TARGETS) or number) and not is_attribute:
            sides[number[1] == "2" if number else has_word(name, TARGETS)].append(name)

    def rank_pair(pair: tuple[str, str]) -> tuple[bool, int, bool]:
        a, b = (set(split_words(name)) - SOURCES - TARGETS - _SIDES - {"id"} for name in pair)
        return a != b, len(a | b), not has_word(pair[0], to_word_set("source src"))

    return sorted(((a, b) for a in sides[0] for b in sides[1]), key=rank_pair)


def get_node_type(name: str) -> str:
    """Reduce a name such as `source_user_id` to the node type that it names."""
    words = [word for word in split_words(name) if word not in _IDS] or split_words(name)
    return "_".join([word for word in words if word not in SOURCES | TARGETS | _SIDES] or words)


def get_endpoint_types(source: str, target: str) -> tuple[str, str]:
    """Return the node types that two endpoint columns name. Each is "" if it names none."""
    stop_words = SOURCES | TARGETS | _SIDES | _PEERS | _IDS
    if not list_endpoint_pairs((source, target)):  # As in `paper,subject`, not `subject,object`.
        stop_words -= _AMBIGUOUS
    a, b = (
        "_".join(word for word in get_node_type(name).split("_") if word not in stop_words)
        for name in (source, target)
    )
    return (a or b, b or a) if has_word(source, _PEERS) or has_word(target, _PEERS) else (a, b)


def are_roles(a: str, b: str) -> bool:
    """Return whether two names are roles of one node type, as `payer` and `payee` are."""
    suffixes = ("er", "ee"), ("er", "ed"), ("or", "ee"), ("ing", "ed"), ("ing", "er")
    return (has_word(a, _ROLES) and has_word(b, _ROLES)) or any(
        first.endswith(x) and second == first.removesuffix(x) + y
        for first, second in ((a, b), (b, a))
        for x, y in suffixes
    )


def match_node_type(name: str, node_types: Iterable[str]) -> str | None:
    """Find the node type that a file, column or value is named after, in the singular or plural."""
    node_types = list(node_types)
    types_by_name = {form: k for k in node_types for form in _list_singular_forms(k)}
    types_by_name |= {normalize_name(node_type): node_type for node_type in node_types}
    stored_name = get_node_type(name.replace(":", "_"))  # Format 2 may have kept a type suffix.
    forms = (
        x for word in (name, get_node_type(name), stored_name) for x in _list_singular_forms(word)
    )
    return next((types_by_name[form] for form in forms if form in types_by_name), None)


def _list_singular_forms(name: str) -> list[str]:
    word = normalize_name(name)
    return [word, *(re.sub(*x, word) for x in (("s$", ""), ("es$", ""), ("ies$", "y")))]
