"""A plan as a comment on a pull request. Whatever came from the repository stays text, and the whole fits."""

import html
import re
from collections.abc import Iterable, Sequence

from skyiac.names import counted
from skyiac.plans.model import Change, Plan, TaskPlan
from skyiac.views.summary import (
    changes_by_task,
    cost_change,
    counts,
    field_text,
    headline,
    is_worth_a_line,
    signed,
    storage_cost,
    values_text,
)
from skyiac.views.sweeps import folded
from skyiac.views.task import change_lines, file_lines, task_rows
from skyiac.views.text import inert

# GitHub takes 65,536 characters. The rest is for the comment's marker.
LIMIT_BYTES = 64_000
_LONGEST_LINE, _MOST_LINES = 400, 150
_NO_WIDTH = "&#8203;"


def text(value: str) -> str:
    """No formatting, HTML, link, mention or reference comes of it. Pairs of backticks stay code."""
    pieces = re.split(r"`([^`|<\\]+)`", inert(_cut(value)).replace("\n", " "))
    return "".join(f"`{piece}`" if number % 2 else _escaped(piece) for number, piece in enumerate(pieces))


def _escaped(value: str) -> str:
    # Mentions and links are found after escapes are undone, so those take a character that cannot be seen.
    def escape(found: re.Match[str]) -> str:
        return f"\\{found[0]}{_NO_WIDTH}" if found[1] else f"\\{found[0]}"

    return re.sub(r"([@#!%]|:(?=/|[\w+-]+:)|(?<=www)\.|(?<=GH)-)|[\\`*_\[\]<>|~&]", escape, value, flags=re.IGNORECASE)


def _cut(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} [cut]"


def block(lines: Iterable[str], language: str = "text", most: int = _MOST_LINES) -> str:
    """No line can end it, since the fence is longer than any run of backticks within."""
    shown = [inert(_cut(line).replace("\n", "\\n").expandtabs(4)) for line in lines]
    shown = [*shown[:most], f"[{len(shown) - most:,} more lines are cut]"] if shown[most:] else shown
    # GitLab runs a line that starts with a slash as a command, should it misjudge a fence.
    body = "\n".join(f" {line}" if line.startswith("/") else line for line in shown)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", body)))
    return f"{fence}{language}\n{body}\n{fence}"


class _Page:
    """Sections get room by their importance, and are printed in their own order."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._parts: dict[int, str] = {}
        self.is_cut = False

    def add(self, place: int, part: str) -> bool:
        fits = (size := len(part.encode()) + 2) <= self._room
        if fits and part:
            self._room -= size
            self._parts[place] = part
        self.is_cut |= not fits
        return fits

    def add_list(self, place: int, head: str, items: Sequence[str], share: float, prefix: str = "- ") -> None:
        """As many as fit in its share of the room that is left, and the number of the rest."""
        room, lines = self._room * share, [head] if head else []
        for item in items:
            room -= len(item.encode()) + len(prefix) + 1
            if room < 0:
                self.is_cut = True
                lines.append(f"{prefix}and {len(items) - len(lines) + bool(head):,} more")
                break
            lines.append(prefix + item)
        self.add(place, "\n".join(lines) if items else "")

    def __str__(self) -> str:
        return "\n\n".join(self._parts[place] for place in sorted(self._parts))


def plan_markdown(plan: Plan) -> str:
    unchanged, plan = sum(not is_worth_a_line(task) for task in plan.tasks), folded(plan)
    page, changes = _Page(LIMIT_BYTES - 500), changes_by_task(plan)
    # What cannot be undone is the last to be cut.
    tasks = sorted(
        filter(is_worth_a_line, plan.tasks), key=lambda task: not _does_harm(task, changes.get(task.name, ()))
    )
    page.add(0, _heading(plan))
    page.add_list(
        1, "> [!CAUTION]\n> **This breaks a policy, and cannot be applied.**", _texts(plan.violations), 0.1, "> - "
    )
    lines = [f"**{text(task.name)}**: {text(headline(task, changes.get(task.name, []), plan))}" for task in tasks]
    page.add_list(2, "", lines, 0.5)
    page.add(3, _totals(plan, unchanged))
    page.add_list(4, "> [!WARNING]", _texts(_risks(plan)), 0.2, "> - ")
    drift = (f"{one.type} {one.name}: {one.description}" for one in plan.drift)
    page.add_list(5, "**Drift: changed outside skyiac**\n", _texts(drift), 0.2)
    page.add_list(6, "**Changes to the policy**\n", _texts(map(field_text, plan.policy_changes)), 0.2)
    others = [one for one in plan.warnings if one not in plan.risks]
    page.add_list(10**6, "**Notes**\n", _texts(others), 0.1)
    sections = [(task.name, _task_body(task, changes.get(task.name, []), plan)) for task in tasks]
    sections += [
        (one.name.replace(":", " "), f"{text(one.summary)}\n\n{_resources(changes[one.name])}")
        for one in plan.shared
        if one.name in changes
    ]
    for number, (name, body) in enumerate(sections):
        is_open = " open" * (len(tasks) == 1 and not number)
        page.add(
            10 + number,
            f"<details{is_open}><summary><code>{html.escape(name)}</code></summary>\n\n{body}\n\n</details>",
        )
    cut = (
        "\n\n*Parts are cut to fit a comment, but the totals are whole. `skyiac show` or `skyiac plan` prints it all.*"
    )
    return f"{page}{cut * page.is_cut}\n"


def _texts(values: Iterable[str]) -> list[str]:
    return list(map(text, values))


def _does_harm(task: TaskPlan, changes: Sequence[Change]) -> bool:
    return bool(task.cancels) or any(change.action in ("replace", "delete") for change in changes)


def _heading(plan: Plan) -> str:
    only = text(f", only {', '.join(plan.targets)}") * bool(plan.targets)
    offline = text(f" (offline{f', against {plan.base}' * bool(plan.base)})") * plan.offline
    return f"### {'Destroy' if plan.destroy else 'Plan for'} {text(plan.stack)}{only}{offline}"


def _totals(plan: Plan, unchanged: int) -> str:
    if not plan.has_work:
        return "**No changes.**"
    before, after = plan.cost.hourly_usd_before, plan.cost.hourly_usd_after
    daily = (
        "" if before is None or after in (None, before) else f" That is {signed(24 * ((after or 0) - before))} a day."
    )
    cancelled = sum(len(task.cancels) for task in plan.tasks)
    facts = [
        f"**Cost: {cost_change(plan).replace('->', '→')}.**{daily}{storage_cost(plan)}",
        f"Resources: {counts(plan)}.",
    ]
    facts += [f"{counted(cancelled, 'running job')} will be cancelled."] * bool(cancelled)
    facts += [f"{counted(unchanged, 'task')} unchanged."] * bool(unchanged)
    return " ".join(facts)


def _risks(plan: Plan) -> list[str]:
    found = list(plan.risks)
    for task in (task for task in plan.tasks if task.has_work and task.cluster_action != "delete"):
        ports = dict.fromkeys(port for one in task.open_ports if one.is_public for port in one.ports)
        found += [f"{task.name} is open to the internet at port {', '.join(ports)}."] * bool(ports)
    return found


def _resources(changes: Sequence[Change]) -> str:
    # A diff has no sign for an update or a replacement but this one.
    signs = {"~": "! update", "±": "! replace"}
    lines = (signs.get(line[0], line[0]) + line[1:] for line in change_lines(changes))
    return block(lines, "diff")


def _task_body(task: TaskPlan, changes: list[Change], plan: Plan) -> str:
    rows: dict[str, list[str]] = {}
    label = ""
    for own, value in task_rows(task, plan):
        rows.setdefault(label := own or label, []).append(value)
    candidates = rows.pop("in order", ())
    parts = []
    if task.edits:
        cells = ((one.path, *values_text(one)) for one in task.edits[:_MOST_LINES])
        parts.append(_table(("Edited", "Before", "After"), [_texts(row) for row in cells]))
    parts += [f"`{name}`\n\n{block(diff.split(chr(10)), 'diff')}" for name, diff in task.script_diffs.items()]
    if task.files and task.has_work:
        lines = (line.replace("~", "!", 1) if line[0] == "~" else line for line in file_lines(task, 50))
        parts.append(f"{'Files' if task.is_new else 'Changed files'} to upload\n\n{block(lines, 'diff')}")
    parts.append("\n".join(f"- **{label}**: {'<br>'.join(_texts(values))}" for label, values in rows.items()))
    parts += [f"Machines, in the order in which they are tried\n\n{block(candidates)}"] * bool(candidates)
    parts += [f"Resources\n\n{_resources(changes)}"] * bool(changes)
    return "\n\n".join(parts)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, [":--"] * len(header), *rows))
