"""cluster.yaml against Ray's own launcher code and moto. No command reaches a machine."""

import inspect
import json
import os
import shutil
import subprocess
import time
import tomllib
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from cluster import aws_account

ROOT = Path(__file__).parents[2]
TOKEN = "hf_" + "secret" * 6
LAPTOP = "203.0.113.7"


@pytest.fixture(scope="module")
def unedited():
    """The file as it is shipped, also in a checkout where it has been filled in."""
    text = (ROOT / "cluster.yaml").read_text()
    text = aws_account._GROUP.sub("# SecurityGroupIds: [sg-UNSET]", text)
    return aws_account._STORAGE.sub("fs-UNSET", text)


@pytest.fixture
def path(tmp_path, unedited):
    (tmp_path / "cluster.yaml").write_text(unedited)
    return tmp_path / "cluster.yaml"


@pytest.fixture
def aws(tmp_path, monkeypatch, unedited):
    """Give a client of an empty account, by the service's name."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_AUTH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    import boto3
    from moto import mock_aws
    from ray.autoscaler._private.aws import node_provider, utils

    config = yaml.safe_load(unedited)
    client = partial(boto3.client, region_name=config["provider"]["region"])

    def instance_types(*_):
        """Only those in the file, because moto takes seconds to list them all."""
        nodes = config["available_node_types"].values()
        names = [node["node_config"]["InstanceType"] for node in nodes]
        return client("ec2").describe_instance_types(InstanceTypes=names)["InstanceTypes"]

    monkeypatch.setattr(node_provider, "list_ec2_instances", instance_types)
    with mock_aws():
        yield client
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()


def bootstrap(path):
    """Check the schema and the account, as `ray up` does before it starts anything."""
    from ray.autoscaler._private.commands import _bootstrap_config

    return _bootstrap_config(yaml.safe_load(path.read_text()), no_config_cache=True)


def open_to(ec2, group_id):
    """Each inbound rule's port, or None for all of them, and who may use it."""
    (group,) = ec2.describe_security_groups(GroupIds=[group_id])["SecurityGroups"]
    return {
        (rule.get("FromPort"), source.get("CidrIp") or source["GroupId"])
        for rule in group["IpPermissions"]
        for source in rule["IpRanges"] + rule["Ipv6Ranges"] + rule["UserIdGroupPairs"]
    }


def test_the_file_passes_the_schemas_of_ray_and_of_run_instances(unedited):
    from botocore.session import get_session
    from botocore.validate import validate_parameters
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load(unedited))
    validate_config(config)
    request = get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in config["available_node_types"].values():
        validate_parameters(node["node_config"] | {"MinCount": 1, "MaxCount": 1}, request)
        assert node["min_workers"] == 0
    assert not any("pip install" in command for command in config["head_setup_commands"])


@pytest.mark.slow
def test_a_head_and_a_spot_worker_start_with_only_ssh_open_and_no_token_in_sight(
    aws, path, monkeypatch, capfd
):
    from ray.autoscaler._private import commands
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    aws_account.main([str(path), "--ssh-from", LAPTOP])
    config = bootstrap(path)
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    monkeypatch.chdir(ROOT)
    runner = Mock()  # in place of `subprocess`, so ssh and rsync are only recorded
    monkeypatch.setattr("ray.autoscaler._private.command_runner.run_cmd_redirected", runner)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    commands.get_or_create_head_node(
        config, str(path), False, False, True, None, _provider=provider, _runner=runner
    )
    gpu = config["available_node_types"]["gpu"]
    provider.create_node(gpu["node_config"], {}, 1)

    ec2 = aws("ec2")
    head, worker = (one["Instances"][0] for one in ec2.describe_instances()["Reservations"])
    assert (gpu["resources"]["GPU"], gpu["max_workers"]) == (1, 2)
    assert "GPU" not in config["available_node_types"]["head"]["resources"]
    assert (head.get("InstanceLifecycle"), worker["InstanceLifecycle"]) == (None, "spot")
    assert head["IamInstanceProfile"]["Arn"].endswith("/factory-head")
    assert "IamInstanceProfile" not in worker
    (group,) = {one["GroupId"] for node in (head, worker) for one in node["SecurityGroups"]}
    assert open_to(ec2, group) == {(22, f"{LAPTOP}/32"), (None, group)}

    (storage,) = aws("efs").describe_file_systems()["FileSystems"]
    targets = aws("efs").describe_mount_targets(FileSystemId=storage["FileSystemId"])
    assert storage["Encrypted"]
    assert {one["SubnetId"] for one in targets["MountTargets"]} == set(
        gpu["node_config"]["SubnetIds"]
    )
    sent = "\n".join(" ".join(call.args[0]) for call in runner.call_args_list)
    assert f"aws_node.sh {storage['FileSystemId']}.efs." in sent
    assert "--dashboard-host=127.0.0.1" in sent
    assert "RAY_AUTH_MODE=token" in sent
    seen = [sent, path.read_text(), json.dumps(config), str([head, worker]), *capfd.readouterr()]
    for secret in (TOKEN, (path.parent / ".ray/auth_token").read_text().strip()):
        assert secret not in "".join(seen)


def test_the_unedited_file_passes_the_bootstrap_but_starts_no_head_until_ssh_is_closed(aws, path):
    config = bootstrap(path)
    head = config["available_node_types"]["head"]["node_config"]
    with pytest.raises(aws("iam").exceptions.NoSuchEntityException):
        aws("iam").get_instance_profile(InstanceProfileName=head["IamInstanceProfile"]["Name"])
    aws_account.main([str(path), "--ssh-from", LAPTOP])
    (group,) = head["SecurityGroupIds"]
    assert {rule for rule in open_to(aws("ec2"), group) if rule[1] != group} == {
        (22, f"{LAPTOP}/32")
    }


def test_preparing_again_keeps_the_storage_and_moves_ssh_to_the_new_address(aws, path):
    aws_account.main([str(path), "--ssh-from", LAPTOP])
    first = path.read_text()
    aws_account.main([str(path), "--ssh-from", "198.51.100.9/24"])
    assert path.read_text() == first
    assert len(aws("efs").describe_file_systems()["FileSystems"]) == 1
    group = aws_account._GROUP.search(first)[1]
    assert open_to(aws("ec2"), group) == {(22, "198.51.100.0/24"), (None, group)}


@pytest.mark.parametrize(
    ("address", "cause"), [("0.0.0.0/0", "much of the internet"), ("", "not an IPv4 address")]
)
def test_ssh_is_not_opened_to_the_world(aws, path, unedited, capsys, address, cause):
    with pytest.raises(SystemExit):
        aws_account.main([str(path), "--ssh-from", address])
    assert cause in capsys.readouterr().err
    assert path.read_text() == unedited


def test_a_node_refuses_storage_that_was_left_unset():
    script = [shutil.which("bash"), ROOT / "cluster/aws_node.sh", "fs-UNSET"]
    run = subprocess.run(script, env={"PATH": "/nowhere"}, capture_output=True, text=True)
    assert (run.returncode, "Run cluster/aws_account.py" in run.stderr) == (1, True)


def test_nodes_get_what_the_package_is_built_from_and_nothing_else(unedited):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {Path(package).parts[0] for package in packages} | {project["project"]["readme"]}
    needed |= {"pyproject.toml", "constraints.txt", ".python-version", "configs", "cluster"}
    assert yaml.safe_load(unedited)["file_mounts"] == {f"~/checkout/{one}": one for one in needed}


def test_ray_reads_the_settings_that_keep_cpu_jobs_from_starting_gpu_workers():
    from ray.data._internal import cluster_autoscaler

    shell = ["bash", "-c", "source cluster/aws_environment.sh; env"]
    lines = subprocess.check_output(shell, cwd=ROOT, env={"PATH": os.defpath}, text=True)
    settings = dict(line.split("=", 1) for line in lines.splitlines())
    assert settings[cluster_autoscaler.CLUSTER_AUTOSCALER_ENV_KEY] == "V2"
    (threshold,) = (name for name, value in settings.items() if value == "inf")
    assert f'"{threshold}"' in inspect.getsource(cluster_autoscaler.DefaultClusterAutoscalerV2)
