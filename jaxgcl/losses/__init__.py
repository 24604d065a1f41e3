"""Losses: pure functions of arrays, with masks, in memory linear in the number of rows."""

from jaxgcl.losses.contrastive import (
    asp_info_nce,
    asp_info_nce_pairs,
    decoupled_info_nce,
    info_nce,
    mutual_information_bound,
)
from jaxgcl.losses.masking import masked_mean
from jaxgcl.losses.partition import debiased_info_nce, log_partition, multi_positive_info_nce
from jaxgcl.losses.regularised import (
    barlow_twins,
    bootstrap,
    cca,
    jensen_shannon,
    jensen_shannon_pairs,
    scaled_cosine,
    triplet,
    vicreg,
)
from jaxgcl.ops.linalg import l2_normalize as unit_rows

__all__ = [
    "asp_info_nce",
    "asp_info_nce_pairs",
    "barlow_twins",
    "bootstrap",
    "cca",
    "debiased_info_nce",
    "decoupled_info_nce",
    "info_nce",
    "jensen_shannon",
    "jensen_shannon_pairs",
    "log_partition",
    "masked_mean",
    "multi_positive_info_nce",
    "mutual_information_bound",
    "scaled_cosine",
    "triplet",
    "unit_rows",
    "vicreg",
]
