"""A real Slurm with a private configuration, whose daemons listen only on loopback."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.loopback import until

SCRIPT = Path(__file__).parents[2] / "cluster/slurm.sh"

# proctrack/linuxproc signals every process of a job, which is the harder case. Each node claims
# more than any job asks for.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
MailProg=/bin/true
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=8 RealMemory=16000 Gres=gpu:2
{nodes}
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, configuration):
        self.environment = os.environ | {
            "SLURM_CONF": str(configuration),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "FACTORY_WORKSPACE": "",
        }

    def run(self, *command, folder=None, **environment):
        return subprocess.check_output(
            list(map(str, command)), cwd=folder, env=self.environment | environment, text=True
        ).strip()

    def submit(self, folder, options, *command, **environment):
        sbatch = ["sbatch", "--parsable", "--cpus-per-task=1", "--mem=4000", *options]
        return self.run(*sbatch, SCRIPT, *command, folder=folder, **environment)

    def job(self, job):
        fields = self.run("scontrol", "show", "job", job).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def result(self, job):
        """Wait for the end, and give the state, the exit status and the number of restarts."""
        until(lambda: not self.run("squeue", "--noheader", "--jobs", job))
        fields = self.job(job)
        return fields["JobState"], int(fields["ExitCode"].split(":")[0]), int(fields["Restarts"])


@contextmanager
def private_slurm(addresses=("127.0.0.1",)):
    """Several nodes listen on every interface, so they are for a machine with only loopback."""
    with ExitStack() as stack:
        # Not below pytest's folder: munge wants a short path that everyone may enter.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        names = [f"node{index}" for index in range(len(addresses))]
        nodes = "\n".join(
            f"NodeName={name} NodeHostname={host} NodeAddr={address} Port={_free_port()}"
            for name, address in zip(names, addresses, strict=True)
        )
        text = CONFIGURATION.format(host=host, port=_free_port(), folder=folder, nodes=nodes)
        if len(addresses) == 1:
            text += "CommunicationParameters=NoInAddrAny,NoCtldInAddrAny\n"
        (folder / "slurm.conf").write_text(text)
        (folder / "gres.conf").write_text(
            "Name=gpu File=/dev/null Flags=nvidia_gpu_env\n"
            "Name=gpu File=/dev/zero Flags=nvidia_gpu_env\n"
        )
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(64))
        slurm = Slurm(folder / "slurm.conf")

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=slurm.environment))
            stack.callback(daemon.terminate)

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{key}={folder / one}" for key, one in files.items()))
        until((folder / "munge").exists)
        start("slurmctld", "-D")
        for name in names:
            start("slurmd", "-D", "-N", name)
        until(lambda: slurm.run("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield slurm
        finally:
            if jobs := slurm.run("squeue", "--noheader", "--format=%i").split():
                slurm.run("scancel", *jobs)
            until(lambda: not slurm.run("squeue", "--noheader"))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
