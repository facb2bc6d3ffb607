"""Decisions on an audit's findings."""

import pytest
from support.fake_server import run_fake_server, write_audit_directory

from kindof import KindofError
from kindof.data import DataSource
from kindof.server.audit_review import AuditReview, FindingDecision


@pytest.fixture
def review(tmp_path):
    return AuditReview(write_audit_directory(tmp_path))


def test_only_accepted_findings_are_written_after_a_restart(review):
    review.decide(1, "accepted")
    review.decide(1, "open")
    review.decide(2, "rejected")
    review.decide(5, "accepted", box=(81, 11, 125, 52))
    review.decide(4, "accepted", label=" Red  fox")
    review.decide(3, "accepted")
    assert review.undo().description == "accept finding 3"
    [sample] = DataSource(AuditReview(review.directory).write_dataset()).read_split("train").samples
    assert sample.labels == ("dog", "cat", "Red fox")
    assert sample.boxes.tolist() == [[10, 10, 50, 50], [81, 11, 125, 52], [80, 60, 120, 110]]


@pytest.mark.parametrize(
    ("number", "options", "message"),
    [
        (4, {}, "a name must have"),
        (4, {"label": "unknown"}, "reserved for unknown objects"),
        (3, {"box": (0, 0, 200, 10)}, "inside the 160 x 120 image"),
        (6, {}, "no finding 6"),
    ],
)
def test_invalid_decision_is_rejected(review, number, options, message):
    with pytest.raises(KindofError, match=message):
        review.decide(number, "accepted", **options)
    assert not review.path.exists()


def test_stale_page_cannot_replace_a_decision_or_decide_a_new_audit(review):
    with run_fake_server(review.directory) as client:
        url = f"/audit/{client.get('/audit').json()['run']}/findings/1?expected=open"
        assert [client.post(url, json={"state": s}).status_code for s in ("accepted", "rejected")] == [
            200,
            409,
        ]
        assert review.decisions == [FindingDecision(1, "accepted")]
        findings_path = review.directory / "findings.jsonl"
        findings_path.write_text(findings_path.read_text().splitlines()[0])
        review.path.unlink()
        assert client.post(url, json={"state": "accepted"}).status_code == 409
        assert client.get("/audit").json()["finding_count"] == 1
