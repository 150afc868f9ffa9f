"""Stand-ins for AWS's Service Quotas and Price List, of which moto has no EC2 data. The prices are made up."""

import functools
import json
import re
from dataclasses import dataclass, field

import botocore.session
from botocore.validate import validate_parameters

ON_DEMAND, SPOT = "L-1216C47A", "L-34B43A08"
HOURLY = {"m7i.xlarge": 0.2, "m8i.4xlarge": 0.85, "c8i.8xlarge": 1.5, "r8i.4xlarge": 1.1, "c5.metal": 4.0}
GP3_MONTHLY, ADDRESS_HOURLY = 0.073, 0.01
# Each region has a prefix for its usage types, and a factor for its prices.
_REGIONS = {"us-west-2": ("USW2-", 1), "eu-west-1": ("EU-", 2)}


@functools.cache
def model(service, operation):
    return botocore.session.get_session().get_service_model(service).operation_model(operation)


def success(operation, value):
    validate_parameters(value, operation.output_shape)
    return 200, {"Content-Type": "application/x-amz-json-1.1"}, value


def failure(operation, code, message):
    assert code in [shape.name for shape in operation.error_shapes]
    return 400, {"Content-Type": "application/x-amz-json-1.1"}, {"__type": code, "Message": message}


def _products():
    """Yield each product's service, family, attributes and price, with the near misses that the real list has."""
    plain = {"operatingSystem": "Linux", "preInstalledSw": "NA", "licenseModel": "No License required"}
    plain |= {"tenancy": "Shared", "capacitystatus": "Used", "marketoption": "OnDemand"}
    for name, price in HOURLY.items():
        family = "Compute Instance (bare metal)" if "metal" in name else "Compute Instance"
        for usage, differences, factor in [
            ("BoxUsage", {"operatingSystem": "Windows"}, 2),
            ("BoxUsage", {"preInstalledSw": "SQL Web"}, 3),
            ("BoxUsage", {"marketoption": "CapacityBlock"}, 0),
            ("DedicatedUsage", {"tenancy": "Dedicated"}, 1.1),
            ("Reservation", {"capacitystatus": "AllocatedCapacityReservation"}, 0),
            ("BoxUsage", {}, 1),
        ]:
            attributes = plain | differences | {"instanceType": name, "usagetype": f"{usage}:{name}"}
            yield "AmazonEC2", family, attributes, price * factor
    yield "AmazonEC2", "System Operation", {"volumeApiName": "gp3", "usagetype": "EBS:VolumeP-IOPS.gp3"}, 0.005
    yield "AmazonEC2", "Storage", {"volumeApiName": "gp3", "usagetype": "EBS:VolumeUsage.gp3"}, GP3_MONTHLY
    for usage, price in [("IdleAddress", 0.5), ("InUseAddress", ADDRESS_HOURLY)]:
        yield "AmazonVPC", None, {"group": "VPCPublicIPv4Address", "usagetype": f"PublicIPv4:{usage}"}, price


def _terms(price):
    dimension = {"beginRange": "0", "endRange": "Inf", "pricePerUnit": {"USD": f"{price:.10f}"}}
    return {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": dimension}, "termAttributes": {}}}


@dataclass
class Account:
    """The quotas and the denied actions of an account, which tests change. `answer` serves both services."""

    quotas: dict = field(default_factory=lambda: {ON_DEMAND: 10_000, SPOT: 10_000})
    denied: set = field(default_factory=set)

    def answer(self, request, body):
        name = request.headers["X-Amz-Target"].partition(".")[2]
        region, signed_for = re.search(r"/\d{8}/([\w-]+)/(\w+)/aws4_request", request.headers["Authorization"]).groups()
        handlers = {"GetServiceQuota": ("service-quotas", self._quota), "GetProducts": ("pricing", self._prices)}
        service, serve = handlers[name]
        operation = model(service, name)
        if (action := f"{signed_for}:{name}") in self.denied:
            return failure(operation, "AccessDeniedException", f"User: me is not authorized to perform: {action}")
        return serve(operation, json.loads(body), region)

    def _quota(self, operation, asked, region):
        if (asked["ServiceCode"], region) != ("ec2", "us-west-2") or asked["QuotaCode"] not in self.quotas:
            return failure(operation, "NoSuchResourceException", "The specified resource does not exist.")
        value = float(self.quotas[asked["QuotaCode"]])
        return success(operation, {"Quota": asked | {"Value": value, "Unit": "None", "Adjustable": True}})

    def _prices(self, operation, asked, region):
        assert region in ("us-east-1", "eu-central-1", "ap-south-1"), "No other region serves the price list."
        offers = []
        for code, (prefix, factor) in _REGIONS.items():
            for service, family, attributes, price in _products():
                attributes = attributes | {"regionCode": code, "usagetype": prefix + attributes["usagetype"]}
                fields = attributes | {"productFamily": family}
                if service == asked["ServiceCode"] and all(
                    fields.get(f["Field"]) == f["Value"] for f in asked["Filters"]
                ):
                    terms = {"Reserved": _terms(price / 2), "OnDemand": _terms(price * factor)}
                    offers.append({"product": {"productFamily": family, "attributes": attributes}, "terms": terms})
        start = int(asked.get("NextToken", 0))  # A page holds one product, so a reader must ask for every page.
        page = {"FormatVersion": "aws_v1", "PriceList": [json.dumps(each) for each in offers[start : start + 1]]}
        if start + 1 < len(offers):
            page["NextToken"] = str(start + 1)
        return success(operation, page)
