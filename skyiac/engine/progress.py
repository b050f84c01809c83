"""Turns the engine's events into skyiac's own."""

import re
import time

from pulumi.automation import EngineEvent, OpType
from pulumi.automation.events import StepEventMetadata

from skyiac.events import Emit, ResourceProgress
from skyiac.graph import TASK_COMPONENT, Graph, GroupKey, Key, Operation, Resource, Step
from skyiac.state.checkpoint import key_in, name_from_urn

_OPERATIONS: dict[OpType, Operation] = {
    OpType.CREATE: "create",
    OpType.UPDATE: "update",
    OpType.DELETE: "delete",
    OpType.CREATE_REPLACEMENT: "replace",
}


class EventReader:
    def __init__(self, graph: Graph, emit: Emit) -> None:
        self.steps: list[Step] = []
        self.errors: list[str] = []
        self.error_texts: dict[Key, str] = {}
        self._emit = emit
        # An event's copy of the inputs has long values cut short, so steps take their resource from the graph.
        self._desired: dict[Key, Resource] = {}
        self._started: dict[Key, float] = {}
        self.expect(graph)

    def expect(self, graph: Graph) -> None:
        self._desired.update({resource.key: resource for resources in graph.values() for resource in resources})

    def __call__(self, event: EngineEvent) -> None:
        if (diagnostic := event.diagnostic_event) and diagnostic.severity == "error":
            text = re.sub(r"<\{%.*?%\}>|\x1b\[[\d;]*m", "", diagnostic.message).strip()
            if not re.fullmatch(r"(update|preview|destroy) (failed|cancell?ed)", text):
                self.errors.append(f"{name_from_urn(diagnostic.urn)}: {text}" if diagnostic.urn else text)
                if diagnostic.urn:
                    key = key_in(diagnostic.urn)
                    self.error_texts[key] = f"{self.error_texts.get(key, '')}\n{text}".strip()
        elif event.resource_pre_event and (step := self._step(event.resource_pre_event.metadata)):
            self.steps.append(step)
            self._started[step.resource.key] = time.monotonic()
            self._emit(ResourceProgress(step, "started"))
        elif (ended := event.res_outputs_event or event.res_op_failed_event) and (step := self._step(ended.metadata)):
            seconds = time.monotonic() - self._started.get(step.resource.key, time.monotonic())
            self._emit(ResourceProgress(step, "done" if event.res_outputs_event else "failed", seconds))

    def _step(self, metadata: StepEventMetadata) -> Step | None:
        state = metadata.new or metadata.old
        is_ours = f"{TASK_COMPONENT}$" in metadata.urn
        if state is None or metadata.op not in _OPERATIONS or not is_ours:
            return None
        operation = _OPERATIONS[metadata.op]
        resource = Resource(type=metadata.type, name=name_from_urn(metadata.urn), inputs=dict(state.inputs or {}))
        return Step(
            operation=operation,
            group=GroupKey.parse(name_from_urn(state.parent)),
            resource=resource if operation == "delete" else self._desired[resource.key],
            changed=tuple(sorted((metadata.keys if operation == "replace" else metadata.diffs) or ())),
        )
