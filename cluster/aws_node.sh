#!/usr/bin/env bash
# Set up a node of cluster.yaml: mount the shared storage, and install the checkout.
# Its argument is the host name of an EFS file system. It is safe to run again.
set -euo pipefail

storage=$1
if [[ $storage == *UNSET* ]]; then
    echo "cluster.yaml names no storage. Run cluster/aws_account.py, then ray up again." >&2
    exit 1
fi

# A new machine holds apt's locks for its own updates, and not all of them can be waited for.
for _ in {1..30}; do
    sudo apt-get update -qq && break
    sleep 10
done
# Triton needs a C compiler to build its GPU kernels.
sudo DEBIAN_FRONTEND=noninteractive apt-get install -qq -o DPkg::Lock::Timeout=600 \
    build-essential nfs-common pipx tmux

if ! mountpoint --quiet /shared; then
    sudo mkdir -p /shared
    # lookupcache=positive: a file that another node has just written is never reported missing.
    sudo mount -t nfs4 "$storage:/" /shared \
        -o nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,noresvport,lookupcache=positive
fi
sudo chown "$(id -u):$(id -g)" /shared

# uv brings the Python that the constraints are for, and installs while a GPU is being paid for.
uv=(pipx run --spec uv==0.13.8 uv)
cd ~/checkout
"${uv[@]}" venv --allow-existing --python "$(cat .python-version)" ~/venv
"${uv[@]}" pip install --python ~/venv --constraint constraints.txt --editable . boto3

# Ray runs each of its commands in a shell that has read this file.
line='source ~/checkout/cluster/aws_environment.sh'
grep -qxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
