"""Work out what a cluster costs for each hour, from AWS's price list and its current spot prices."""

import json
from datetime import UTC, datetime

from vmsweep.cluster.aws.names import ResourceNames, client
from vmsweep.cluster.aws.preflight.account_check import AccountFacts, InstanceType
from vmsweep.cluster.aws.settings import AwsSettings
from vmsweep.common.aws import s3
from vmsweep.common.errors import Unavailable

PRICE_LIST_REGION = "us-east-1"  # Only a few regions serve the list, and each has the prices of all regions.
HOURS_PER_MONTH = 730
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "preInstalledSw": "NA",
    "licenseModel": "No License required",
    "tenancy": "Shared",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


def describe(names: ResourceNames, settings: AwsSettings, facts: AccountFacts) -> list[str]:
    """Say what the cluster costs at idle and at full size, or why that is not known."""
    lines = ["Cost in US dollars, with disks and addresses, but without S3, data transfer, tax or discounts:"]
    try:
        disk_and_address = _disk(names.region, settings.disk_gib)
        if facts.public_addresses:
            disk_and_address += _address(names.region)
        idle = _on_demand(names.region, facts.head) + disk_and_address
        lines.append(f"  At idle, with only the head: ${idle:,.2f} an hour")
        if settings.spot:
            workers = [price for instance_type in facts.workers for price in _spot(names, instance_type)]
        else:
            workers = [_on_demand(names.region, instance_type) for instance_type in facts.workers]
    except Unavailable as error:
        needed = "pricing:GetProducts and, for spot workers, ec2:DescribeSpotPriceHistory"
        return [*lines, f"  {error}", f"  The estimate needs {needed}. The cluster works without it."]
    low = f"${idle + settings.max_nodes * (min(workers) + disk_and_address):,.2f}"
    high = f"${idle + settings.max_nodes * (max(workers) + disk_and_address):,.2f}"
    full = f"  At full size: {low} an hour"
    if low != high:
        full = f"  At full size: {low} to {high} an hour, depending on the workers' types"
    if settings.spot:
        full += ", at current spot prices"
    return [*lines, full]


def _on_demand(region: str, instance_type: InstanceType) -> float:
    return _list_price(
        instance_type.name, region, "AmazonEC2", {"instanceType": instance_type.name, **_PLAIN_LINUX}, "BoxUsage"
    )


def _disk(region: str, gib: int) -> float:
    filters = {"productFamily": "Storage", "volumeApiName": "gp3"}
    return gib * _list_price("a gp3 disk", region, "AmazonEC2", filters, "EBS:VolumeUsage.gp3") / HOURS_PER_MONTH


def _address(region: str) -> float:
    filters = {"group": "VPCPublicIPv4Address"}
    return _list_price("a public address", region, "AmazonVPC", filters, "PublicIPv4:InUseAddress")


def _list_price(what: str, region: str, service: str, attributes: dict[str, str], usage: str) -> float:
    """Look up one on-demand price. No filter can match `usage`, since each region puts its own prefix before it."""
    matches = attributes | {"regionCode": region}
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in matches.items()]
    with s3.explain_errors(f"read the price of {what}"):
        pages = client("pricing", PRICE_LIST_REGION).get_paginator("get_products")
        texts = list(pages.paginate(ServiceCode=service, Filters=filters).search("PriceList"))
    try:
        prices = {
            float(dimension["pricePerUnit"]["USD"])
            for offer in map(json.loads, texts)
            if usage in offer["product"]["attributes"]["usagetype"]
            for term in offer["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
        }
    except (LookupError, TypeError, ValueError):  # The API's model does not fix the list's form, which may change.
        raise Unavailable(f"AWS's price list gives the price of {what} in a form that vmsweep cannot read.") from None
    if len(prices) != 1 or 0 in prices:
        raise Unavailable(f"AWS's price list has no single price for {what} in {region}.")
    return prices.pop()


def _spot(names: ResourceNames, instance_type: InstanceType) -> list[float]:
    """List the current price in each zone where the cluster may launch this type."""
    with s3.explain_errors(f"read the spot price of {instance_type.name}"):
        pages = names.client("ec2").get_paginator("describe_spot_price_history")
        asked = {
            "InstanceTypes": [instance_type.name],
            "ProductDescriptions": ["Linux/UNIX"],
            "StartTime": datetime.now(UTC),
        }
        history = sorted(pages.paginate(**asked).search("SpotPriceHistory"), key=lambda each: each["Timestamp"])
    latest = {each["AvailabilityZone"]: float(each["SpotPrice"]) for each in history}
    if not (prices := [latest[zone] for zone in instance_type.zones if zone in latest]):
        raise Unavailable(f"AWS has no spot price for {instance_type.name} in the cluster's zones.")
    return prices
