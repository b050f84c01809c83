"""Public task files, read in place and compared with SkyPilot's own reading of them."""

import json

import jsonschema
import pytest
import yaml

import skyiac
from skyiac.spec.models.schema import json_schema
from tests.support import CORPUS, needs_corpus

pytestmark = needs_corpus

EXPECTED = json.loads((CORPUS / "expected.json").read_text())["files"] if CORPUS.exists() else {}
ACCEPTED = [name for name, facts in EXPECTED.items() if facts["accepted"]]
OLD_SPELLINGS = [name for name, facts in EXPECTED.items() if not facts["schema_ok"]]
REFUSED = [name for name in EXPECTED if name not in ACCEPTED + OLD_SPELLINGS]


def comparable(task):
    resources = [json.dumps(entry, sort_keys=True) for entry in task["resources"]]
    return {**task, "resources": resources if task["ordered"] else sorted(resources)}


@pytest.mark.parametrize("name", ACCEPTED)
def test_reads_what_skypilot_reads(name):
    [report] = skyiac.validate(CORPUS / name).model_dump(mode="json")["files"]
    assert report["errors"] == []
    assert report["kind"] == EXPECTED[name]["kind"]
    assert list(map(comparable, report["tasks"])) == list(map(comparable, EXPECTED[name]["tasks"]))


def test_old_spellings_pass_with_todays_form_in_a_warning():
    assert len(OLD_SPELLINGS) == 6
    for report in skyiac.validate(*(CORPUS / name for name in OLD_SPELLINGS)).files:
        assert report.ok, report.errors
        assert any("'job_recovery'" in text or "under 'config'" in text for text in report.warnings)


def test_a_replica_range_without_a_target_is_refused_as_in_skypilot():
    assert len(REFUSED) == 2
    for report in skyiac.validate(*(CORPUS / name for name in REFUSED)).files:
        assert "target_qps_per_replica" in report.errors[0]


def test_the_editor_schema_takes_every_accepted_file():
    validator = jsonschema.Draft202012Validator(json_schema())
    for name in ACCEPTED:
        for document in filter(None, yaml.safe_load_all((CORPUS / name).read_text())):
            assert validator.is_valid(document), name
