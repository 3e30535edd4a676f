# A Ray cluster on AWS: a CPU head, and spot GPU workers that exist only while there is work.
# See docs/cluster.md. This file has been tested against a simulated AWS, and not on the real one.
#
#   python cluster/aws_account.py --ssh-from YOUR_IP   # fills in the two values that end in UNSET
#   ray up cluster.yaml                                # from this folder
cluster_name: factory
max_workers: 2
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-2
  cache_stopped_nodes: false  # Otherwise `ray down` leaves the head's disk, and its bill.
  security_group: {GroupName: factory-nodes}

auth:
  ssh_user: ubuntu
auth_mode: token

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: factory-head}  # Workers have no AWS rights at all.
      <<: &every_node
        # A group that Ray makes has SSH open to the world. aws_account.py names its own here, and
        # until it has run there is no profile for the head, so no machine can start.
        # SecurityGroupIds: [sg-UNSET]
        # The pinned PyTorch needs an image with NVIDIA driver 580 or later.
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  gpu:
    min_workers: 0
    resources: {}
    node_config:
      InstanceType: p5.4xlarge  # One 80 GB H100, which the largest backbones need.
      InstanceMarketOptions: {MarketType: spot}
      <<: *every_node

# Named one by one: Ray reads every file below a mount, even those that rsync leaves out.
file_mounts:
  ~/checkout/cluster: cluster
  ~/checkout/configs: configs
  ~/checkout/factory: factory
  ~/checkout/kernels: kernels
  ~/checkout/.python-version: .python-version
  ~/checkout/constraints.txt: constraints.txt
  ~/checkout/pyproject.toml: pyproject.toml
  ~/checkout/README.md: README.md
rsync_exclude: [__pycache__, .env]

setup_commands:
  - bash ~/checkout/cluster/aws_node.sh fs-UNSET
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
