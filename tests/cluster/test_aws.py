"""The AWS file through `ray up` and `ray down`, against moto. Its instances are only records, so
SSH is replaced by a program that writes down what it was asked."""

import json

import pytest
import yaml

from tests.cluster.hosts import fill_in

pytestmark = pytest.mark.cluster

STAND_INS = """mkdir bin && for tool in ssh rsync; do
printf '#!/bin/sh\\necho "$@" >>~/asked\\n' >bin/$tool && chmod +x bin/$tool; done"""
RAY = "cd work && PATH=~/bin:$PATH ray"
START_WORKERS = """
import yaml
from ray.autoscaler._private.commands import _bootstrap_config
from ray.autoscaler._private.providers import _get_node_provider
import os; os.chdir("work")
config = _bootstrap_config(yaml.safe_load(open("cluster/aws.yaml")))
provider = _get_node_provider(config["provider"], config["cluster_name"])
for kind in ("trainers", "actors", "cpus"):
    tags = {"ray-node-type": "worker", "ray-user-node-type": kind, "ray-node-name": kind}
    provider.create_node(config["available_node_types"][kind]["node_config"], tags, 1)
"""


@pytest.fixture(scope="module")
def aws(hosts):
    def call(service, operation, **arguments):
        code = f"boto3.client('{service}').{operation}(**{arguments!r})"
        return json.loads(
            hosts("laptop").python(f"import boto3, json; print(json.dumps({code}, default=str))")
        )

    return call


def instances(aws):
    found = (
        each for r in aws("ec2", "describe_instances")["Reservations"] for each in r["Instances"]
    )
    return {
        next(t["Value"] for t in i["Tags"] if t["Key"] == "ray-user-node-type"): i for i in found
    }


def listed(value):
    return value if isinstance(value, list) else [value]


def test_up_and_down_with_only_our_roles_and_no_port_open_to_the_world(hosts, aws):
    laptop = hosts("laptop")
    files, given = laptop.home / "work" / "cluster", {"Bucket": "mine", "SshFrom": "203.0.113.7/32"}
    aws(
        "cloudformation",
        "create_stack",
        StackName="storyray",
        TemplateBody=(files / "aws-access.yaml").read_text(),
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in given.items()],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    group = aws("cloudformation", "describe_stacks")["Stacks"][0]["Outputs"][0]["OutputValue"]
    image = aws("ec2", "describe_images")["Images"][0]["ImageId"]
    fill_in(files / "aws.yaml", REGION="us-west-2", AMI_ID=image, SECURITY_GROUP_ID=group)
    laptop.run(STAND_INS)

    laptop.run(f"{RAY} up --yes cluster/aws.yaml")
    assert list(instances(aws)) == ["head"]
    laptop.python(START_WORKERS)  # as the head's autoscaler would

    running = instances(aws)
    assert {
        kind: (
            i["InstanceType"],
            i.get("InstanceLifecycle"),
            i["IamInstanceProfile"]["Arn"].split("/")[-1],
        )
        for kind, i in running.items()
    } == {
        "head": ("m6i.xlarge", None, "storyray-head"),
        "trainers": ("g6.2xlarge", None, "storyray-worker"),
        "actors": ("g6.xlarge", "spot", "storyray-worker"),
        "cpus": ("m6i.4xlarge", "spot", "storyray-worker"),
    }
    assert {g["GroupId"] for i in running.values() for g in i["SecurityGroups"]} == {group}
    rules = aws("ec2", "describe_security_groups", GroupIds=[group])["SecurityGroups"][0][
        "IpPermissions"
    ]
    assert {(rule.get("ToPort"), at["CidrIp"]) for rule in rules for at in rule["IpRanges"]} == {
        (22, given["SshFrom"])
    }
    assert {pair["GroupId"] for rule in rules for pair in rule["UserIdGroupPairs"]} == {group}

    roles = [role["RoleName"] for role in aws("iam", "list_roles")["Roles"]]
    (shared,) = (policy["Arn"] for policy in aws("iam", "list_policies", Scope="Local")["Policies"])
    assert sorted(roles) == ["storyray-head", "storyray-worker"]
    for role in roles:
        attached = aws("iam", "list_attached_role_policies", RoleName=role)["AttachedPolicies"]
        assert [policy["PolicyArn"] for policy in attached] == [shared]
    version = aws("iam", "get_policy_version", PolicyArn=shared, VersionId="v1")["PolicyVersion"]
    reached = {each["Resource"] for each in version["Document"]["Statement"]}
    assert reached == {"arn:aws:s3:::mine", "arn:aws:s3:::mine/*"}
    assert aws("iam", "list_role_policies", RoleName="storyray-worker")["PolicyNames"] == []
    own = aws("iam", "get_role_policy", RoleName="storyray-head", PolicyName="autoscaler")
    document = yaml.safe_load(str(own["PolicyDocument"]))  # moto gives an inline policy as text
    actions = {a for each in document["Statement"] for a in listed(each["Action"])}
    assert not any("*" in action or action.startswith("s3") for action in actions)

    asked = (laptop.home / "asked").read_text()
    assert "--dashboard-host=127.0.0.1" in asked
    assert "RAY_AUTH_MODE" in asked
    assert "0.0.0.0" not in asked
    assert "ray-wheels" not in asked, "Ray's defaults would install a nightly build"

    laptop.run(f"{RAY} down --yes cluster/aws.yaml")
    assert {i["State"]["Name"] for i in instances(aws).values()} == {"terminated"}
