"""Renders a plan as a pull request comment. Text from the repository is escaped, and the result fits the size limit."""

import html
import re
from collections.abc import Iterable, Sequence

from skyiac.names import counted
from skyiac.plans.model import Change, Plan, TaskPlan
from skyiac.views.summary import (
    belongs_in_summary,
    changes_by_task,
    cost_change,
    counts,
    field_text,
    headline,
    signed,
    storage_cost,
    values_text,
)
from skyiac.views.sweeps import fold_sweeps
from skyiac.views.task import change_lines, file_lines, task_rows
from skyiac.views.text import escape_controls

# GitHub accepts 65,536 characters. The remainder is left for the comment's marker.
LIMIT_BYTES = 64_000
_LONGEST_LINE, _MOST_LINES = 400, 150
_ZERO_WIDTH_SPACE = "&#8203;"


def text(value: str) -> str:
    """Escapes a value so that it yields no formatting, HTML, link, mention or reference.

    Code in backticks stays code.
    """
    pieces = re.split(r"`([^`|<\\]+)`", escape_controls(_cut(value)).replace("\n", " "))
    return "".join(f"`{piece}`" if number % 2 else _escaped(piece) for number, piece in enumerate(pieces))


def _escaped(value: str) -> str:
    # Mentions and links are detected after escapes are undone, so a zero-width space has to break them up.
    def escape(found: re.Match[str]) -> str:
        return f"\\{found[0]}{_ZERO_WIDTH_SPACE}" if found[1] else f"\\{found[0]}"

    return re.sub(r"([@#!%]|:(?=/|[\w+-]+:)|(?<=www)\.|(?<=GH)-)|[\\`*_\[\]<>|~&]", escape, value, flags=re.IGNORECASE)


def _cut(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} [cut]"


def block(lines: Iterable[str], language: str = "text", most: int = _MOST_LINES) -> str:
    """Returns a code block. Its fence is longer than any run of backticks inside, so no line can end it early."""
    shown = [escape_controls(_cut(line).replace("\n", "\\n").expandtabs(4)) for line in lines]
    shown = [*shown[:most], f"[{len(shown) - most:,} more lines are cut]"] if shown[most:] else shown
    # GitLab runs a line that starts with a slash as a command, should it misjudge a fence.
    body = "\n".join(f" {line}" if line.startswith("/") else line for line in shown)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", body)))
    return f"{fence}{language}\n{body}\n{fence}"


class _Page:
    """A page of limited size. Sections get room in the order in which they are added, and are printed by `place`."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._parts: dict[int, str] = {}
        self.is_cut = False

    def add(self, place: int, part: str) -> bool:
        """Adds a section if it fits, and returns whether it did."""
        fits = (size := len(part.encode()) + 2) <= self._room
        if fits and part:
            self._room -= size
            self._parts[place] = part
        self.is_cut |= not fits
        return fits

    def add_list(self, place: int, head: str, items: Sequence[str], share: float, prefix: str = "- ") -> None:
        """Adds as many items as fit in the fraction `share` of the remaining room, followed by a count of the rest."""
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
    unchanged, plan = sum(not belongs_in_summary(task) for task in plan.tasks), fold_sweeps(plan)
    page, changes = _Page(LIMIT_BYTES - 500), changes_by_task(plan)
    # Tasks with irreversible changes come first, so that they are the last to be cut.
    tasks = sorted(
        filter(belongs_in_summary, plan.tasks), key=lambda task: not _is_destructive(task, changes.get(task.name, ()))
    )
    page.add(0, _heading(plan))
    page.add_list(
        1, "> [!CAUTION]\n> **This breaks a policy, and cannot be applied.**", _texts(plan.violations), 0.1, "> - "
    )
    lines = [f"**{text(task.name)}**: {text(headline(task, changes.get(task.name, []), plan))}" for task in tasks]
    page.add_list(2, "", lines, 0.5)
    page.add(3, _totals(plan, unchanged))
    page.add_list(4, "> [!WARNING]", _texts(_risks(plan)), 0.2, "> - ")
    drift = (f"{drifted.type} {drifted.name}: {drifted.description}" for drifted in plan.drift)
    page.add_list(5, "**Drift: changed outside skyiac**\n", _texts(drift), 0.2)
    page.add_list(6, "**Changes to the policy**\n", _texts(map(field_text, plan.policy_changes)), 0.2)
    others = [warning for warning in plan.warnings if warning not in plan.risks]
    page.add_list(10**6, "**Notes**\n", _texts(others), 0.1)
    sections = [(task.name, _task_body(task, changes.get(task.name, []), plan)) for task in tasks]
    sections += [
        (shared.name.replace(":", " "), f"{text(shared.summary)}\n\n{_resources(changes[shared.name])}")
        for shared in plan.shared
        if shared.name in changes
    ]
    for number, (name, body) in enumerate(sections):
        is_open = " open" if len(tasks) == 1 and not number else ""
        page.add(
            10 + number,
            f"<details{is_open}><summary><code>{html.escape(name)}</code></summary>\n\n{body}\n\n</details>",
        )
    cut = (
        "\n\n*Parts are cut to fit a comment, but the totals are whole. `skyiac show` or `skyiac plan` prints it all.*"
    )
    return f"{page}{cut}\n" if page.is_cut else f"{page}\n"


def _texts(values: Iterable[str]) -> list[str]:
    return list(map(text, values))


def _is_destructive(task: TaskPlan, changes: Sequence[Change]) -> bool:
    return bool(task.cancels) or any(change.action in ("replace", "delete") for change in changes)


def _heading(plan: Plan) -> str:
    only = text(f", only {', '.join(plan.targets)}") if plan.targets else ""
    against = f", against {plan.base}" if plan.base else ""
    offline = text(f" (offline{against})") if plan.offline else ""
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
    if cancelled:
        facts.append(f"{counted(cancelled, 'running job')} will be cancelled.")
    if unchanged:
        facts.append(f"{counted(unchanged, 'task')} unchanged.")
    return " ".join(facts)


def _risks(plan: Plan) -> list[str]:
    found = list(plan.risks)
    for task in (task for task in plan.tasks if task.has_work and task.cluster_action != "delete"):
        ports = dict.fromkeys(port for opened in task.open_ports if opened.is_public for port in opened.ports)
        if ports:
            found.append(f"{task.name} is open to the internet at port {', '.join(ports)}.")
    return found


def _resources(changes: Sequence[Change]) -> str:
    # Diff highlighting has only "!" for both an update and a replacement.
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
        cells = ((edit.path, *values_text(edit)) for edit in task.edits[:_MOST_LINES])
        parts.append(_table(("Edited", "Before", "After"), [_texts(row) for row in cells]))
    parts += [f"`{name}`\n\n{block(diff.split(chr(10)), 'diff')}" for name, diff in task.script_diffs.items()]
    if task.files and task.has_work:
        lines = (line.replace("~", "!", 1) if line[0] == "~" else line for line in file_lines(task, 50))
        parts.append(f"{'Files' if task.is_new else 'Changed files'} to upload\n\n{block(lines, 'diff')}")
    parts.append("\n".join(f"- **{label}**: {'<br>'.join(_texts(values))}" for label, values in rows.items()))
    if candidates:
        parts.append(f"Machines, in the order in which they are tried\n\n{block(candidates)}")
    if changes:
        parts.append(f"Resources\n\n{_resources(changes)}")
    return "\n\n".join(parts)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, [":--"] * len(header), *rows))
