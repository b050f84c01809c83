"""A plan as a file: what was shown, what it was made from, and the choices that it fixes."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ConfigDict, ValidationError

from skyiac.errors import SkyiacError
from skyiac.names import digest, first_few
from skyiac.plans.model import RUNS, Plan
from skyiac.record import Record
from skyiac.targets.api.placement import PinnedPlacement
from skyiac.targets.registry import target_of

FORMAT_VERSION = 1
KIND = "skyiac-plan"


class Flags(Record):
    """Those that the plan was made with. Paths start at the project's root."""

    run: dict[str, Any] = {}
    resources: dict[str, Any] = {}
    name: str | None = None
    num_nodes: int | None = None
    workdir: str | None = None
    envs: dict[str, str] = {}
    env_file: str | None = None
    config: tuple[str, ...] = ()
    secret_names: tuple[str, ...] = ()


class Choices(Record):
    """By task: what may have come out otherwise by the time that the plan is applied."""

    pins: dict[str, PinnedPlacement] = {}
    """Rented machines that the state does not have yet."""
    commits: dict[str, str] = {}
    commands: dict[str, dict[str, Any]] = {}
    """Settings that --base took from its revision."""


class Digests(Record):
    """Of all that the plan was made from, in parts, so that a change can be named."""

    stack: dict[str, str] = {}
    tasks: dict[str, dict[str, str]] = {}
    manifests: dict[str, str] = {}
    """By task."""
    files: dict[str, dict[str, str]] = {}
    """By manifest, and then by path."""


class SavedPlan(Record):
    """What `skyiac plan --out` writes. It holds no secret."""

    model_config = ConfigDict(title="skyiac plan file")

    kind: Literal["skyiac-plan"] = "skyiac-plan"
    format_version: int = FORMAT_VERSION
    checksum: str = ""
    """Of all the rest. It shows damage and edits, but is no signature."""
    made_by: str
    made_at: float
    state_id: str | None
    """None if the state had not been started."""
    serial: int
    project_folder: str = "."
    """From where the plan was made."""
    source: str | None = None
    base: str = "."
    variable_files: tuple[str, ...] = ()
    flags: Flags = Flags.model_construct()
    digests: Digests = Digests.model_construct()
    choices: Choices = Choices.model_construct()
    plan: Plan

    def encoded(self) -> bytes:
        document = self.model_dump(mode="json")
        return json.dumps(document | {"checksum": _checksum(document)}, indent=1).encode() + b"\n"

    @classmethod
    def decoded(cls, raw: bytes, name: str) -> "SavedPlan":
        def refusal(what: str, remedy: str = "Make the plan again, with `skyiac plan --out`") -> SkyiacError:
            return SkyiacError(f"{name} {what}. Nothing was changed. {remedy}.")

        try:
            document = json.loads(raw)
        except (ValueError, RecursionError):
            raise refusal("is cut short or damaged") from None
        if not isinstance(document, dict) or document.get("kind") != KIND:
            raise refusal("is not a plan file", "`skyiac plan --out FILE` writes one; --format json does not")
        if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
            raise refusal("was written by a newer skyiac", "Upgrade this one")
        if document.get("checksum") != _checksum(document):
            raise refusal("has been edited since it was made")
        try:
            return cls.model_validate(document)
        except ValidationError:
            raise refusal("is damaged") from None


def plan_file_schema() -> dict[str, Any]:
    from skyiac.spec.schema import DRAFT

    return {"$schema": DRAFT, **SavedPlan.model_json_schema()}


def _checksum(document: Mapping[str, Any]) -> str:
    return digest({key: _plain(value) for key, value in document.items() if key != "checksum"})


def _plain(value: Any) -> Any:
    """Tools that only reformat JSON write 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def differences(saved: Digests, now: Digests) -> list[str]:
    found = [f"its {key} changed" for key, value in saved.stack.items() if now.stack.get(key) != value]
    found += [f"the task {name} was added" for name in now.tasks if name not in saved.tasks]
    found += [f"the task {name} was removed" for name in saved.tasks if name not in now.tasks]
    uploads = set()
    for name in (name for name in saved.tasks if name in now.tasks):
        if parts := _unequal(saved.tasks[name], now.tasks[name]):
            found.append(f"the task {name} changed ({first_few(parts)})")
        uploads.add((saved.manifests[name], now.manifests[name]))
    paths = {path for old, new in uploads if old != new for path in _unequal(saved.files[old], now.files[new]) or ["?"]}
    return found + [f"uploaded files changed ({first_few(sorted(paths))})"] * bool(paths)


def _unequal(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def beyond(fresh: Plan, approved: Plan, *, same_names: bool = True) -> list[str]:
    """Whatever the fresh plan would do that the approved one did not show.

    Names differ, and inputs with them, if the approved plan was made before the state had its id.
    """
    shown_changes = {(str(change.action), change.type, change.name): change for change in approved.changes}
    shown_tasks = {task.name: task for task in approved.tasks}
    found = []
    for change in fresh.changes:
        # Only the engine's preview knows of some replacements.
        actions = (change.action, "replace") if change.action == "update" else (change.action,)
        same = next(filter(None, (shown_changes.get((one, change.type, change.name)) for one in actions)), None)
        # A local node's inputs are paths on whichever machine it is.
        has_fixed_inputs = same_names and change.action != "delete" and not target_of(change.type).runs_on_this_machine
        if same is None or (change.loses_data and not same.loses_data):
            found.append(f"{change.action} {change.name}")
        elif has_fixed_inputs and digest(change.inputs) != digest(same.inputs):
            found.append(f"{change.action} {change.name} with other inputs")
    found += [f"change policy.{one.path}" for one in fresh.policy_changes if one not in approved.policy_changes]
    for task in fresh.tasks:
        shown = shown_tasks.get(task.name)
        found += [f"cancel job {job} of {task.name}" for job in task.cancels if not shown or job not in shown.cancels]
        if task.cluster_action in ("create", "replace") and shown:
            places = (shown.placement, *shown.fallbacks)
            others = (one for one in (task.placement, *task.fallbacks) if one and one not in places)
            found += [f"put {task.name} on {one.instance_type or 'nodes'} in {one.where}" for one in others][:1]
        if task.action == "refuse":
            found += [f"disturb job {job} of {task.name}" for job in task.waits_for]
        elif task.action in RUNS and not (shown and shown.action in RUNS):
            found.append(f"run {task.name}")
    limit, price = approved.cost.hourly_usd_max, fresh.cost.hourly_usd_max
    if limit is not None and (price is None or price > limit):
        found.append(f"cost more than ${limit:,.2f} an hour")
    return found
