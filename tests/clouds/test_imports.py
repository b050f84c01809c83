"""The modules of a cloud import each other in one direction only, counting imports inside functions."""

from graphlib import TopologicalSorter

import grimp
import pytest


@pytest.mark.parametrize("folder", ["aws", "gcp", "vm", "log_stores"])
def test_there_is_no_import_cycle(folder):
    graph = grimp.build_graph("skyiac", exclude_type_checking_imports=True, cache_dir=None)
    modules = graph.find_descendants(f"skyiac.targets.{folder}")
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert any(imports.values())
    TopologicalSorter(imports).prepare()  # raises a CycleError that lists the modules
