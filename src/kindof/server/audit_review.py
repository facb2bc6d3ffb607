"""`AuditReview`: the decisions on the findings of an `audit` directory."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from kindof.auditing import (
    DECISIONS_FILE,
    AuditInfo,
    Finding,
    ImageLabels,
    read_findings,
    read_labels,
    write_corrected_dataset,
)
from kindof.auditing.findings import FINDINGS_FILE
from kindof.discovery.outputs import encode_editable_json
from kindof.discovery.review.decision_file import (
    DecisionFile,
    Decisions,
    ReviewItemNotFound,
    read_file_signature,
)
from kindof.discovery.review.decisions import ReviewImage
from kindof.discovery.review.validation import validate_box, validate_class_name
from kindof.errors import translate_read_errors
from kindof.results.drawing import Box
from kindof.system.filesystem import PathLike, compute_file_digest

FindingState = Literal["open", "accepted", "rejected"]
_VERBS = {"open": "reopen", "accepted": "accept", "rejected": "reject"}


@dataclass(frozen=True)
class FindingDecision:
    """The decision on finding `id`. `box` and `label` replace the finding's unless they are None."""

    id: int
    state: FindingState
    box: Box | None = None
    label: str | None = None


class _Audit(NamedTuple):
    signature: object
    run_id: str
    info: AuditInfo
    findings: dict[int, Finding]
    labels: dict[str, ImageLabels]  # of the images that have a finding


class AuditReview(DecisionFile):
    """The findings in `directory`, an output of `audit`. Each decision is on disk when its method returns."""

    def __init__(self, directory: PathLike) -> None:
        directory = Path(directory).expanduser().absolute()
        self._audit = _read_audit(directory)
        super().__init__(directory / DECISIONS_FILE)

    @property
    def run_id(self) -> str:
        """A digest of the findings, which a new audit changes."""
        return self._get_audit().run_id

    @property
    def info(self) -> AuditInfo:
        return self._get_audit().info

    @property
    def findings(self) -> list[Finding]:
        """The findings by descending score."""
        return list(self._get_audit().findings.values())

    @property
    def decisions(self) -> list[FindingDecision]:
        self._refresh()
        return list(self._decisions.values())

    def get_finding(self, number: int) -> Finding:
        if finding := self._get_audit().findings.get(number):
            return finding
        raise ReviewItemNotFound(f"there is no finding {number} under review")

    def get_state(self, number: int) -> FindingState:
        self._refresh()
        decision = self._decisions.get(number)
        return decision.state if decision else "open"

    def get_labels(self, finding: Finding) -> ImageLabels:
        if labels := self._get_audit().labels.get(finding.image):
            return labels
        raise ReviewItemNotFound(f"finding {finding.id} has image={finding.image!r}, which was not audited")

    def get_image(self, finding: Finding) -> ReviewImage:
        labels = self.get_labels(finding)
        return ReviewImage(id=finding.id, file_name=finding.image, width=labels.width, height=labels.height)

    def decide(
        self, number: int, state: FindingState, box: Sequence[float] | None = None, label: str | None = None
    ) -> None:
        """Accept, reject or reopen finding `number`.

        Args:
            number: The finding's `id`.
            state: `open` removes the decision.
            box: If accepted, pixel xyxy that replace the finding's.
            label: If accepted, a class name that replaces the finding's. An `unknown` finding requires one.

        Raises:
            KindofError: `box` or `label` is invalid.
        """
        with self.lock():
            finding = self.get_finding(number)
            decision = FindingDecision(number, state)
            if state == "accepted" and box is not None:
                decision = replace(decision, box=validate_box(box, self.get_image(finding)))
            if state == "accepted" and (label is not None or finding.kind == "unknown"):
                decision = replace(decision, label=validate_class_name(label or "", self.info.class_ids))
            values = {number: None if state == "open" else decision}
            self._save_change(f"{_VERBS[state]} finding {number}", number, values)

    def write_dataset(self) -> Path:
        """Write the data set with only the accepted findings applied, and return its directory."""
        with self.lock():
            accepted = [
                replace(finding, box=decision.box or finding.box, label=decision.label or finding.label)
                for finding in self.findings
                if (decision := self._decisions.get(finding.id)) and decision.state == "accepted"
            ]
            return write_corrected_dataset(self.directory, accepted)

    def _get_audit(self) -> _Audit:
        self._refresh()
        return self._audit

    def _read_signature(self) -> object:
        decisions_signature = self.path.exists() and read_file_signature(self.path)
        return read_file_signature(self.directory / FINDINGS_FILE), decisions_signature

    def _read_decisions(self) -> Decisions:
        if self._audit.signature != read_file_signature(self.directory / FINDINGS_FILE):
            self._audit = _read_audit(self.directory)
        if not self.path.exists():
            return {}
        with translate_read_errors(self.path):
            content = TypeAdapter(_DecisionsFile).validate_json(self.path.read_bytes())
        return {decision.id: decision for decision in content.decisions}

    def _encode_decisions(self, decisions: Decisions) -> bytes:
        return encode_editable_json({"decisions": [asdict(item) for item in decisions.values() if item]})


@dataclass
class _DecisionsFile:
    decisions: list[FindingDecision]


def _read_audit(directory: Path) -> _Audit:
    signature = read_file_signature(directory / FINDINGS_FILE)
    findings = {finding.id: finding for finding in read_findings(directory)}
    images = {finding.image for finding in findings.values()}
    labels = {labels.image: labels for labels in read_labels(directory) if labels.image in images}
    run_id = compute_file_digest(directory / FINDINGS_FILE)[:12]
    return _Audit(signature, run_id, AuditInfo.load(directory), findings, labels)
