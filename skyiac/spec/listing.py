"""The tasks that a stack file lists: read from their files, expanded over their matrices, and put in order."""

import os
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from skyiac.errors import InputError
from skyiac.names import safe_name
from skyiac.spec.documents import Entry, is_stack, no_such_task, split_header
from skyiac.spec.limits import MAX_TASKS
from skyiac.spec.matrix import Point, points
from skyiac.spec.roles import Sweep
from skyiac.spec.spellings import normal_task
from skyiac.spec.tree import Findings, Node
from skyiac.spec.yaml_reader import read_documents


class Listing:
    """Reads the `tasks` map of one stack file. Most errors are collected in `findings`."""

    def __init__(self, stack: Node, root: Path, findings: Findings) -> None:
        self._stack, self._root, self._findings = stack, root, findings
        self._written = tasks.fields if (tasks := stack.get("tasks")) else {}
        self._task_files: dict[Path, Node | None] = {}
        self.files: set[Path] = set()
        """The task files that have been read."""

    def entries(self, shared: list[Node]) -> list[Entry]:
        """Returns the tasks in dependency order, with matrices expanded. `shared` are each task's weakest layers."""
        expanded, count = {}, 0
        for name in self._written:
            expanded[name] = points(self._stack, name, self._findings)
            if (count := count + (len(expanded[name]) or 1)) > MAX_TASKS:
                message = f"passes the limit of {MAX_TASKS} tasks. Split the stack."
                raise InputError([self._stack.says(message, "tasks")])
        after, found = {name: self._dependencies(name) for name in self._written}, []
        for name in self._in_order(after):
            earlier = (task for other in after[name] for task in [point.name for point in expanded[other]] or [other])
            plain = Entry(safe_name(name), [*shared, *self._parts(name)], tuple(map(safe_name, earlier)))
            found += [self._matrix_entry(point, plain, self._written[name]) for point in expanded[name]] or [plain]
        for name in [name for name, times in Counter(entry.name for entry in found).items() if times > 1][:1]:
            self._findings.errors.append(self._stack.says(f"has two tasks named '{name}'. Rename one.", "tasks"))
        return found

    def _parts(self, name: str) -> list[Node]:
        """Returns the named task's own layers: its file, if it has one, and then the fields written in the stack."""
        entry = self._written[name]
        if isinstance(entry.value, str):
            entry = entry.holding({"file": entry})
        in_file = self._task_file(file) if (file := entry.get("file")) else None
        if entry.value is None:
            self._findings.errors.append(self._stack.says("is empty. Give a path or a task.", "tasks", name))
        own = normal_task(entry.without("file", "after", "matrix", "max_parallel"), self._findings)
        return [*filter(None, [in_file]), own.with_field("name", entry.holding(name)) if own.is_map else own]

    def _matrix_entry(self, point: Point, plain: Entry, written: Node) -> Entry:
        limit = written.get("max_parallel")
        sweep = Sweep(name=plain.name, values=point.values, max_parallel=int(limit.value) if limit else None)
        own = normal_task(point.fields, self._findings).with_field("name", written.holding(point.name))
        return Entry(safe_name(point.name), [*plain.parts, own], plain.after, sweep, point=own)

    def _dependencies(self, name: str) -> list[str]:
        stack, entries = self._stack, self._written
        given = entries[name].get("after")
        known = []
        for other in [] if given is None else given.value if isinstance(given.value, list) else [given]:
            if other.text in entries:
                known.append(other.text)
            else:
                self._findings.errors.append(stack.says(no_such_task(other.text, entries), "tasks", name, "after"))
        return list(dict.fromkeys(known))

    def _in_order(self, after: dict[str, list[str]]) -> list[str]:
        sorter = TopologicalSorter[str](dict.fromkeys(after, ()))  # first, so that ties keep the file's order
        for name, others in after.items():
            sorter.add(name, *others)
        try:
            return list(sorter.static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            message = f"forms a cycle: {' after '.join(cycle)}. Remove one of these."
            self._findings.errors.append(self._stack.says(message, "tasks", cycle[0], "after"))
            return list(after)

    def _task_file(self, file: Node) -> Node | None:
        """Reads a task file once, however many tasks use it. Returns None after reporting an error."""
        path = self._root / os.path.expanduser(file.text.replace("\0", ""))
        if path in self._task_files:
            return self._task_files[path]
        self._task_files[path] = None
        try:
            documents = read_documents(path, os.path.relpath(path), self._findings)
        except InputError as error:
            for found in error.diagnostics:
                if not found.line:
                    message = f"{file.text}: {found.message} Paths in a stack start at the project's root."
                    self._findings.errors.append(file.says(message, "file"))
                else:
                    self._findings.errors.append(found)
            return None
        self.files.add(path.resolve())
        tasks = split_header(documents)[1] if documents else []
        if len(tasks) != 1 or is_stack(tasks[0]) or not tasks[0].is_map:
            message = f"{file.text} must hold exactly one task. List several here, joined by 'after'."
            self._findings.errors.append(file.says(message, "file"))
        else:
            self._task_files[path] = normal_task(tasks[0], self._findings)
        return self._task_files[path]
