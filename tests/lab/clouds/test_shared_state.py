import shutil

import botocore.session

from tests.support import until


def test_a_fresh_home_takes_over_a_stack_whose_state_is_in_s3(aws, lab):
    login = {name: aws.env[name.upper()] for name in ("aws_access_key_id", "aws_secret_access_key")}
    s3 = botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=aws.env["AWS_ENDPOINT_URL"], **login)
    s3.create_bucket(Bucket="team-state")
    aws.write("Pulumi.yaml", "name: team\nbackend: {url: 's3://team-state/skyiac'}")
    aws.task(run=f"{until('go')}; echo finished")
    aws.env["PULUMI_CONFIG_PASSPHRASE"] = "the team's"
    colleague = aws.another_person()
    shutil.copytree(aws.cwd, colleague.cwd, dirs_exist_ok=True)
    reviewed = colleague.json("plan", "t.yaml", "--out", aws.cwd / "t.plan")
    lab.new_images()
    aws.run("up", "t.plan", "--detach")
    [image] = (one["inputs"]["ami"] for one in reviewed["changes"] if one["type"] == aws.node_type)
    assert image in str(aws.instance()["request"]), "the image that was reviewed, though there is a newer one"

    status = colleague.status()
    assert status["status"] == "UP" and "PULUMI_CONFIG_PASSPHRASE" in status["jobs"][0]["detail"]
    aws.mark("go")
    aws.run("logs", "t")
    assert colleague.run("logs", "t").lines == ["finished"]

    colleague.env["PULUMI_CONFIG_PASSPHRASE"] = "the team's"
    assert colleague.json("plan", "t.yaml", "--detailed-exitcode")["changes"] == []
    colleague.run(
        "plan", "t.yaml", "--ports", 8080, "--config", "aws.source_ranges=0.0.0.0/0", "--out", aws.cwd / "t.plan"
    )
    aws.run("up", "t.plan")
    assert ("8080", ["0.0.0.0/0"]) in lab.firewall()
    assert "hello" in colleague.run("exec", "t", "--", "echo", "hello").out
    colleague.run("destroy", "t", "--yes")
    assert lab.leftovers() == ["bucket team-state"]
