"""The first of a task's contexts in which its pods fit."""

import math

from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.infra.kubernetes import capabilities, kubeconfig
from skyiac.infra.kubernetes.fitting import Fit, fit
from skyiac.infra.kubernetes.names import RUN_SECONDS
from skyiac.infra.kubernetes.pods import own_labels, pod_template, pods
from skyiac.infra.kubernetes.room import check_room
from skyiac.infra.kubernetes.services import services
from skyiac.infra.kubernetes.settings import Settings, contexts_for
from skyiac.infra.kubernetes.site import ClusterSite
from skyiac.infra.kubernetes.volumes import for_the_s3_driver
from skyiac.infra.mounts import mounts_at
from skyiac.infra.target import Offer, Placement, Question
from skyiac.spec.tree import Findings
from skyiac.storage.model import Mount
from skyiac.storage.wishes import has_wishes


def first_settings(question: Question) -> Settings:
    return Settings(question, contexts_for(question, kubeconfig.contexts())[0])


def check(question: Question) -> Findings:
    return capabilities.check(first_settings(question))


def offers(question: Question, findings: Findings) -> list[Offer]:
    if findings.errors:
        return []
    known, passed_over = kubeconfig.contexts(), Findings()
    for number, context in enumerate(contexts_for(question, known)):
        settings = Settings(question, context)
        found = capabilities.check(settings) if number else Findings()
        try:
            offer = None if found.errors else _offer(settings, known, found)
        except SkyiacError as error:
            found.errors.append(question.says(str(error), "infra"))
        if not found.errors and offer:
            findings.warnings += [*passed_over.errors, *found.warnings]
            return [offer]
        passed_over.errors += found.errors
    findings.errors += passed_over.errors
    return []


def compile_offer(question: Question, offer: Offer) -> list[Resource]:
    settings, namespace = Settings(question, offer.placement.region), offer.looked_up["namespace"]
    return [
        *pods(settings, offer.looked_up["fit"], namespace, offer.mounts),
        *services(settings, namespace),
        *for_the_s3_driver(settings, offer.mounts, namespace, own_labels(settings)),
    ]


def _offer(settings: Settings, known: kubeconfig.Contexts, findings: Findings) -> Offer | None:
    question, namespace, api = settings.question, settings.namespace(known), None
    why_not = known.why_not(settings.context)
    if why_not and (known.namespaces or not question.offline):
        (findings.warnings if question.offline else findings.errors).append(question.says(why_not, "infra"))
    if not (question.offline or why_not):
        from skyiac.infra.kubernetes.api import api_for

        api = api_for(settings.context or "")
    nodes = api.nodes() if api else None
    fitted = fit(settings, nodes, findings)
    if nodes is not None and not settings.autoscaler and not findings.errors:
        check_room(question, fitted, nodes, findings)
    mounts: tuple[Mount, ...] = ()
    if not findings.errors and has_wishes(question.task, question.request):
        account = pod_template(settings, fitted, namespace)["spec"].get("serviceAccountName")
        mounts = mounts_at(ClusterSite(settings, namespace, account, api).site(), question, findings)
    if findings.errors:
        return None
    values, has_queue = settings.values, settings.queue and settings.values.kueue
    limits = {
        "admission": values.kueue.admission_timeout if has_queue and values.kueue else None,
        "scheduling": values.provision_timeout,
    }
    offer = Offer(
        Placement(
            infra="kubernetes",
            region=settings.context,
            instance_type=question.request.fields.instance_type,
            accelerators=fitted.accelerator.as_json() if fitted.accelerator else None,
            spot=question.request.fields.use_spot,
            node_hourly_usd=_price(settings, fitted),
        ),
        looked_up={"namespace": namespace, "fit": fitted},
        patience={stage: seconds for stage, seconds in limits.items() if seconds is not None and seconds >= 0},
        is_queued=bool(settings.queue),
        notes=_notes(settings, fitted, namespace),
        mounts=mounts,
        blueprint={"port_mode": settings.asked_port_mode} if settings.asked_port_mode else {},
        private_ports=settings.private_ports,
        most_minutes=math.ceil(int(settings.run_seconds) / 60) if settings.queue and settings.run_seconds else None,
    )
    if not question.offline:
        from skyiac.infra.kubernetes.preflight import check_pods

        check_pods(settings, compile_offer(question, offer), mounts, findings)
    return offer


def _price(settings: Settings, fitted: Fit) -> float | None:
    """A pod adds nothing to the bill of a cluster that has its nodes anyway. One that gets nodes for it does."""
    pricing = settings.values.pricing
    if pricing is None:
        return None if settings.autoscaler else 0
    gpu = fitted.accelerator
    return pricing.hourly(fitted.cpus, fitted.memory_gb, {gpu.name: fitted.devices} if gpu else {})


def _notes(settings: Settings, fitted: Fit, namespace: str) -> dict[str, str]:
    pod, fields = pod_template(settings, fitted, namespace), settings.question.request.fields
    each = [f"{fitted.cpus:g} CPUs", f"{fitted.memory_gb:g} GB"]
    each += ["spot"] * fields.use_spot + ([fitted.fabric[0]] if fitted.fabric else [])
    notes = {
        "pods": f"{', '.join(each)}, in namespace {namespace}",
        "image": str(pod["spec"]["containers"][0]["image"]).partition("@")[0],
    }
    if settings.queue:
        notes["queue"] = settings.queue + (f", priority {fields.priority_class}" if fields.priority_class else "")
    seconds = pod["metadata"]["annotations"].get(RUN_SECONDS) if settings.queue else None
    if settings.uses_dws or seconds:
        notes["dws"] = f"nodes for at most {int(seconds) / 3600:.3g} h" if seconds else "nodes for at most 7 days"
    if fields.ports and settings.port_mode:
        ways = {"loadbalancer": "a load balancer, which may be public", "ingress": "an ingress, which may be public"}
        notes["exposed"] = f"through {ways.get(settings.port_mode, 'the address of the head pod')}"
    return notes
