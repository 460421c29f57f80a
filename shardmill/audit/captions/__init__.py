"""Captions that don't fit their picture, file names and boilerplate."""

from shardmill.audit.captions.findings import CHANGED_COLUMNS, INPUT_COLUMNS, audit_captions, check_misfits
from shardmill.audit.captions.fit import CaptionEvidence

__all__ = ["CHANGED_COLUMNS", "INPUT_COLUMNS", "CaptionEvidence", "audit_captions", "check_misfits"]
