"""The splits that their names mark as being for evaluation, with or without labels."""

import re

from shardmill.samples.schema import AVOID

_VALIDATION, _TEST = "val|dev", "test|hold.?out|held.?out|bench|query|gallery"


def is_for_testing(split: str) -> bool:
    return split == AVOID or bool(re.search(_TEST, split))


def is_for_evaluation(split: str) -> bool:
    return is_for_testing(split) or bool(re.search(_VALIDATION, split))
