# shellcheck shell=bash
# The environment of every shell on a node of cluster.yaml, and so of Ray's workers.
export PATH=~/venv/bin:$PATH
export FACTORY_WORKSPACE=/shared/workspace

# Models are downloaded once for all nodes. `hf auth login` keeps its token here too.
export HF_HOME=/shared/huggingface
export HF_XET_CACHE=~/.cache/xet

export RAY_AUTH_MODE=token
export RAY_USAGE_STATS_REPORT_URL=  # Ray sends one report even when they are turned off.
export RAY_worker_niceness=0  # By default, Ray runs its workers at a low priority.

# Ray Data would start GPU workers for the cores that `prepare` and `ensemble` can use.
export RAY_DATA_CLUSTER_AUTOSCALER=V2
export RAY_DATA_CLUSTER_SCALING_UP_UTIL_THRESHOLD=inf
