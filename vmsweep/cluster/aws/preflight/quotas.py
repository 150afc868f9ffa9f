"""Compare the vCPUs that a cluster needs with what the account's quotas leave for it."""

import re
from collections import Counter
from dataclasses import dataclass

from vmsweep.cluster.aws.names import ID_TAG, ResourceNames, tag
from vmsweep.cluster.aws.preflight.account_check import AccountFacts
from vmsweep.cluster.aws.settings import AwsSettings
from vmsweep.common.aws import s3
from vmsweep.common.errors import Unavailable

# Each row has a pattern for the names of instance types, what AWS calls them, and their on-demand and spot quotas.
_FAMILIES = [
    (r"dl\d", "DL", "L-6E869C2A", "L-85EED4F7"),
    (r"f\d", "F", "L-74FC7D96", "L-88CF9481"),
    (r"(g|gr|vt)\d", "G and VT", "L-DB2E81BA", "L-3819A6DF"),
    (r"hpc\d", "HPC", "L-F7808C92", None),
    (r"inf\d", "Inf", "L-1945791B", "L-B5D1601B"),
    (r"p\d", "P", "L-417A185B", "L-7212CCBC"),
    (r"trn\d", "Trn", "L-2C3B7624", "L-6B0D517C"),
    (r"u[-\d]", "high-memory", "L-43DA4232", None),
    (r"x\d", "X", "L-7295265B", "L-E3A00192"),
    (r"([acdhimrtz]|im|is)\d", "standard", "L-1216C47A", "L-34B43A08"),
]
_TYPES_PER_REQUEST = 100


@dataclass(frozen=True)
class Quota:
    """A limit on the vCPUs of one family of instance types, in one region."""

    code: str
    name: str


@dataclass(frozen=True)
class Demand:
    """What a cluster asks of one quota."""

    head: int
    """This is the number of the head's vCPUs, or 0 if the head counts against another quota."""
    worker_sizes: list[int]
    """This lists the vCPUs of each worker type that counts against this quota."""
    max_nodes: int

    @property
    def most(self) -> int:
        """Count the vCPUs at full size. Every worker may be of the largest type, if the others have run out."""
        return self.head + self.max_nodes * max(self.worker_sizes, default=0)

    def workers_within(self, vcpus: int) -> tuple[int, int]:
        """Count the workers that fit beside the head, if all are of the largest type and if all are of the smallest."""
        counts = [min(self.max_nodes, max(0, vcpus - self.head) // size) for size in self.worker_sizes]
        return min(counts, default=0), max(counts, default=0)


@dataclass(frozen=True)
class QuotaFinding:
    lines: list[str]
    obstacle: str | None
    """This says why the cluster could run no episode, if it is known that it could not."""


def quota_of(instance_type: str, spot: bool) -> Quota | None:
    """Return the quota that an instance type counts against, or None if vmsweep does not know it."""
    for pattern, family, on_demand_code, spot_code in _FAMILIES:
        code = spot_code if spot else on_demand_code
        if code and re.match(pattern, instance_type):
            return Quota(code, f"{'spot' if spot else 'on-demand'} {family} instances")
    return None


def check(names: ResourceNames, settings: AwsSettings, facts: AccountFacts) -> QuotaFinding:
    """Say how each quota stands. A quota that cannot be read is reported, and is never an obstacle."""
    lines = [f"vCPU quotas in {names.region}:"]
    demands = _demands(settings, facts)
    unknown = demands.pop(None, None)
    head_fits = True
    a_worker_fits = bool(unknown and unknown.worker_sizes)
    used = _in_use(names)
    for quota, demand in demands.items():
        assert quota
        needs = f"  For {quota.name}, the cluster needs up to {demand.most}"
        request = f"      {_request(names.region, quota, used[quota] + demand.most)}"
        try:
            limit = _limit(names, quota)
        except Unavailable as error:
            lines += [f"{needs}. That was not checked.", f"    {error}"]
            lines += ["    The check needs servicequotas:GetServiceQuota. If the quota is too low, run:", request]
            if demand.worker_sizes:
                a_worker_fits = True
            continue
        free = max(0, limit - used[quota])
        lines.append(f"{needs}. The quota is {limit}, of which other instances use {used[quota]}.")
        if free < demand.most:
            lines += [f"    {_shortage(demand, free)} To request more, which can take hours or days:", request]
        if demand.head > free:
            head_fits = False
        if max(demand.workers_within(free)) > 0:
            a_worker_fits = True
    if unknown:
        lines.append("  Some of the instance types are of a family whose quota vmsweep does not know or check.")
    if not head_fits:
        return QuotaFinding(lines, f"The account's vCPU quota in {names.region} leaves no room for the head.")
    if not a_worker_fits:
        return QuotaFinding(lines, f"The account's vCPU quota in {names.region} leaves no room for a worker.")
    return QuotaFinding(lines, None)


def _demands(settings: AwsSettings, facts: AccountFacts) -> dict[Quota | None, Demand]:
    """Group the head and the worker types by their quota. Types whose quota is not known come under None."""
    demands = {quota_of(facts.head.name, spot=False): Demand(facts.head.cores, [], settings.max_nodes)}
    for worker in facts.workers:
        demand = demands.setdefault(quota_of(worker.name, settings.spot), Demand(0, [], settings.max_nodes))
        demand.worker_sizes.append(worker.cores)
    return demands


def _shortage(demand: Demand, free: int) -> str:
    if free < demand.head:
        return "That leaves no room for the head."
    fewest, most = demand.workers_within(free)
    if fewest == most:
        return f"That leaves room for {most} of the {demand.max_nodes} workers."
    return f"That leaves room for {fewest} to {most} of the {demand.max_nodes} workers, depending on their types."


def _request(region: str, quota: Quota, vcpus: int) -> str:
    return (
        f"aws service-quotas request-service-quota-increase --region {region} --service-code ec2 "
        f"--quota-code {quota.code} --desired-value {vcpus}"
    )


def _limit(names: ResourceNames, quota: Quota) -> int:
    with s3.explain_errors("read the quota"):
        answer = names.client("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=quota.code)
    if "Value" not in answer["Quota"]:
        reason = answer["Quota"].get("ErrorReason", {}).get("ErrorMessage", "AWS gave no value.")
        raise Unavailable(f"Cannot read the quota: {reason}")
    return int(answer["Quota"]["Value"])


def _in_use(names: ResourceNames) -> Counter[Quota | None]:
    """Count the vCPUs that the region's other instances take from each quota. The cluster's own are in its demand."""
    ec2 = names.client("ec2")
    live = [{"Name": "instance-state-name", "Values": ["pending", "running"]}]
    instances = [
        each
        for each in ec2.get_paginator("describe_instances").paginate(Filters=live).search("Reservations[].Instances[]")
        if tag(each, ID_TAG) != names.id
        # Dedicated Hosts and Capacity Blocks have quotas of their own.
        and each.get("Placement", {}).get("Tenancy") != "host"
        and each.get("InstanceLifecycle") != "capacity-block"
    ]
    types = sorted({each["InstanceType"] for each in instances})
    vcpus: dict[str, int] = {}
    for start in range(0, len(types), _TYPES_PER_REQUEST):
        # A filter passes over a type that AWS has retired, where the parameter InstanceTypes would fail.
        batch = [{"Name": "instance-type", "Values": types[start : start + _TYPES_PER_REQUEST]}]
        for facts in ec2.get_paginator("describe_instance_types").paginate(Filters=batch).search("InstanceTypes"):
            vcpus[facts["InstanceType"]] = facts["VCpuInfo"]["DefaultVCpus"]
    used = Counter[Quota | None]()
    for each in instances:
        quota = quota_of(each["InstanceType"], spot=each.get("InstanceLifecycle") == "spot")
        used[quota] += vcpus.get(each["InstanceType"], 0)
    return used
