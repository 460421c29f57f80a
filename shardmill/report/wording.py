"""What pages call each status and flag."""

TITLES = {
    "kept": "Kept",
    "failed": "Could not be read",
    "filtered": "Filtered out",
    "duplicate": "Duplicates",
    "leak": "Leaks",
    "mislabeled": "Suspect labels",
    "miscaptioned": "Suspect captions",
    "outlier": "Outliers",
    "lookalike": "Look-alikes",
    "unselected": "Not selected",
}
# The column that says how sure the audit is of a finding. Higher is more suspect.
SCORES = {
    "duplicate": "duplicate_score",
    "leak": "duplicate_score",
    "lookalike": "duplicate_score",
    "mislabeled": "label_score",
    "miscaptioned": "caption_score",
    "outlier": "outlier_score",
}


def clip(text: str | None, longest: int = 100) -> str:
    """Text with its middle left out, since both ends of a path matter."""
    text = text or ""
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
