"""Finding the errors in a data set's labels, and writing a corrected copy."""

# ruff: noqa: F401
from kindof.auditing.audit_dataset import AuditResult, audit
from kindof.auditing.corrections import write_corrected_dataset
from kindof.auditing.findings import (
    AUDIT_FILE,
    DECISIONS_FILE,
    AuditInfo,
    Finding,
    ImageLabels,
    read_findings,
    read_labels,
)
