"""The user's own Pulumi program. It applies the stack `dev` of the project in the current folder."""

import pulumi
from pulumi import automation


def program():
    pulumi.ComponentResource("acme:net:Vpc", "my-vpc").register_outputs({})
    pulumi.export("vpc", "vpc-123")


if __name__ == "__main__":
    automation.create_stack("dev", "platform", program, opts=automation.LocalWorkspaceOptions(work_dir=".")).up()
