"""A rendered template with the values that CloudFormation would put into it."""

import re

from prefect_finetune.targets.ecs.stack_template import render

ACCOUNT = "123456789012"
REGION = "us-east-1"


def arn(service, resource):
    return f"arn:aws:{service}:{REGION}:{ACCOUNT}:{resource}"


def role_arn(name):
    return f"arn:aws:iam::{ACCOUNT}:role/{name}"


class Deployed:
    """`values` replace what a name in the template stands for, such as the id of a network that moto has made."""

    def __init__(self, choices, template=None, **values):
        template, name = template or render(choices), choices.stack
        self.resources = template["Resources"]
        self.values = {parameter: each["Default"] for parameter, each in template["Parameters"].items()}
        self.values |= {
            "AWS::AccountId": ACCOUNT,
            "AWS::Partition": "aws",
            "AWS::Region": REGION,
            "AWS::StackName": name,
            "Cluster": name,
            "Cluster.Arn": arn("ecs", f"cluster/{name}"),
            "Events.Arn": arn("sqs", name),
            "ExecutionRole.Arn": role_arn("ExecutionRole"),
            "JobRole.Arn": role_arn("JobRole"),
            "Logs.Arn": arn("logs", f"log-group:{name}:*"),
            "Network": "vpc-1",
            "Repository.Arn": arn("ecr", f"repository/{name}"),
        }
        self.values |= values

    def resolved(self, value):
        match value:
            case {"Ref": name}:
                return self.values[name]
            case {"Fn::GetAtt": [name, attribute]}:
                return self.values[f"{name}.{attribute}"]
            case {"Fn::Sub": [text, variables]}:
                values = self.values | variables
                return re.sub(r"\$\{(.*?)}", lambda name: str(values[name[1]]), text)
            case {"Fn::Sub": text}:
                return self.resolved({"Fn::Sub": [text, {}]})
            case dict():
                return {key: self.resolved(item) for key, item in value.items()}
            case list():
                return [self.resolved(item) for item in value]
        return value

    @property
    def user_data(self):
        return self.resolved(self.resources["Machine"]["Properties"]["LaunchTemplateData"]["UserData"]["Fn::Base64"])

    def policies(self, role):
        """The documents of a role's own policies, and of those of the stack that are attached to it."""
        properties = self.resources[role]["Properties"]
        attached = [each["Ref"] for each in properties.get("ManagedPolicyArns", []) if "Ref" in each]
        policies = [*properties.get("Policies", []), *(self.resources[name]["Properties"] for name in attached)]
        return [self.resolved(policy["PolicyDocument"]) for policy in policies]
