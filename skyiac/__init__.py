"""Infrastructure as code for AI jobs. The names below are the Python API; see docs/python-api.md."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from skyiac.ci.comments import comment as comment
    from skyiac.errors import InputError as InputError
    from skyiac.errors import NotFoundError as NotFoundError
    from skyiac.errors import SkyiacError as SkyiacError
    from skyiac.program import pulumi_program as pulumi_program
    from skyiac.spec.overrides import Overrides as Overrides
    from skyiac.workflows.access import cp as cp
    from skyiac.workflows.cost import cost as cost
    from skyiac.workflows.destroy import destroy as destroy
    from skyiac.workflows.execute import exec_job as exec_job
    from skyiac.workflows.init import init as init
    from skyiac.workflows.inventory import check as check
    from skyiac.workflows.inventory import gpus as gpus
    from skyiac.workflows.jobs import cancel as cancel
    from skyiac.workflows.jobs import queue as queue
    from skyiac.workflows.logs import logs as logs
    from skyiac.workflows.move_state import move_state as move_state
    from skyiac.workflows.options import PlanOptions as PlanOptions
    from skyiac.workflows.plan import plan as plan
    from skyiac.workflows.plan_files import show as show
    from skyiac.workflows.power import autostop as autostop
    from skyiac.workflows.power import start as start
    from skyiac.workflows.power import stop as stop
    from skyiac.workflows.prices import refresh_catalog as refresh_catalog
    from skyiac.workflows.reconcile import reconcile as reconcile
    from skyiac.workflows.status import status as status
    from skyiac.workflows.unlock import unlock as unlock
    from skyiac.workflows.up import up as up
    from skyiac.workflows.validate import validate as validate

# Loaded on first use, so that `skyiac --help` pays for none of them.
_EXPORTS = {
    "InputError": "errors",
    "NotFoundError": "errors",
    "Overrides": "spec.overrides",
    "PlanOptions": "workflows.options",
    "SkyiacError": "errors",
    "autostop": "workflows.power",
    "cancel": "workflows.jobs",
    "check": "workflows.inventory",
    "comment": "ci.comments",
    "cost": "workflows.cost",
    "cp": "workflows.access",
    "destroy": "workflows.destroy",
    "exec_job": "workflows.execute",
    "gpus": "workflows.inventory",
    "init": "workflows.init",
    "logs": "workflows.logs",
    "move_state": "workflows.move_state",
    "plan": "workflows.plan",
    "pulumi_program": "program",
    "queue": "workflows.jobs",
    "reconcile": "workflows.reconcile",
    "refresh_catalog": "workflows.prices",
    "show": "workflows.plan_files",
    "start": "workflows.power",
    "status": "workflows.status",
    "stop": "workflows.power",
    "unlock": "workflows.unlock",
    "up": "workflows.up",
    "validate": "workflows.validate",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'skyiac' has no attribute {name!r}")
    found = getattr(import_module(f"skyiac.{_EXPORTS[name]}"), name)
    # Pulumi itself handles what its program raises.
    if not isinstance(found, type) and name != "pulumi_program":
        from skyiac.spec.arguments import checked

        found = checked(found)
    return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return sorted(_EXPORTS)
