"""The API server judges the pods that public task files compile to."""

import json
from dataclasses import replace

from skyiac.placement.place import place
from skyiac.spec.loading.load import load
from skyiac.spec.loading.overrides import Overrides
from skyiac.spec.project import find_project
from skyiac.spec.tree import Findings
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.kubernetes.names import POD
from tests.support import CORPUS, needs_corpus

# What the plan rules out, each with its reason. Storage is left out, since much of it is a placeholder.
CANNOT_GO = {"image_id", "instance_type", "autostop", "accelerators", "enable_docker"}


@needs_corpus
def test_every_file_that_can_go_to_kubernetes_passes_a_dry_run(machine, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(machine.home / ".kube" / "config"))
    overrides = Overrides(resources={"infra": "k8s"}, config=["kubernetes.autoscaler=generic"])
    manifests, passed, ruled_out = [], set(), {}
    for path in sorted(CORPUS.glob("*.yaml")):
        for task in load(path, find_project(machine.cwd), overrides, user_config=False).tasks:
            bare = task.spec.model_copy(update={"file_mounts": {}, "volumes": {}, "workdir": None})
            findings = Findings()
            requests = task.spec.resources.requests
            queries = [
                PlacementQuery(replace(task, spec=bare), one, f"{path.stem}-0", offline=True) for one in requests
            ]
            pin = place(queries, None, findings)
            if pin is None:
                ruled_out[path.name] = {error.field.rpartition(".")[2] for error in findings.errors}
                continue
            passed.add(path.name)
            manifests += [one.inputs for one in pin.resources if one.type != POD or one.name.endswith("-0")]
    assert {name: fields for name, fields in ruled_out.items() if not fields <= CANNOT_GO} == {}
    assert len(passed) >= 235 and sum("dws-kueue" in name for name in passed) == 3
    # Not YAML, in which kubectl would read a digest such as 12e34 as a number.
    text = "\n".join(map(json.dumps, manifests))
    accepted = machine.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", text=text)
    assert len(accepted.splitlines()) == len(manifests)
