"""A real Slurm of two nodes, each with a network, a host name and processes of its own, joined by a virtual cable."""

import os
import shlex
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "srun", "munged", "mungekey", "setpriv", "unshare", "nsenter", "ip")
NODES = {"node-a": "192.0.2.1", "node-b": "192.0.2.2"}
_SETTINGS = """
ClusterName=test
SlurmctldHost=node-a(192.0.2.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
NodeName=node-a,node-b CPUs=2
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE
"""


@dataclass(frozen=True)
class Cluster:
    login: int
    """A process on the first node."""

    def __call__(self, *command):
        """The output of a command that is typed on the first node."""
        inside = ["nsenter", "--net", "--uts", f"--target={self.login}", *map(str, command)]
        return subprocess.run(inside, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def submit(self, *arguments):
        return self("sbatch", "--parsable", *arguments)

    def job(self, job):
        return dict(word.partition("=")[::2] for word in self("scontrol", "--oneliner", "show", "job", job).split())

    def ending(self, job):
        """The job's last state and how often it was queued again, once it has left the queue."""
        wait_for(lambda: not self("squeue", "--noheader", "--array", f"--jobs={job}"))
        facts = self.job(job)
        return facts["JobState"], int(facts["Restarts"])


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1)


@contextmanager
def cluster_in(folder):
    """SLURM_CONF must name `slurm.conf` in the folder. No port is opened on the machine's own network."""
    (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # version 2 needs systemd
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in NODES.items()))
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
    with ExitStack() as stack:
        first, second = (stack.enter_context(_node(folder, name)) for name in NODES)
        ends = ["cable", "netns", first, "type", "veth", "peer", "name", "cable", "netns", second]
        subprocess.run(["ip", "link", "add", *map(str, ends)], check=True)
        wait_for(lambda: "slurmctld version" in (folder / "node-a.log").read_text(), 60)
        cluster = Cluster(first)
        wait_for(lambda: cluster("sinfo", "--noheader", "--format=%D %T") == "2 idle", 60)
        yield cluster


@contextmanager
def _node(folder, name):
    files = " ".join(f"--{kind}-file=$PWD/munge.{kind}" for kind in ("key", "pid", "log", "seed"))
    controller = f"munged --force --socket=$PWD/munge.sock {files}; slurmctld -D &"
    script = f"""
        hostname {name}; mount --bind hosts /etc/hosts; mkdir -p state spool-{name}
        until ip address add {NODES[name]}/24 dev cable 2>/dev/null; do sleep 0.1; done
        ip link set lo up; ip link set cable up
        {controller if name == "node-a" else "until [ -S munge.sock ]; do sleep 0.1; done"}
        slurmd -D & wait
    """
    # When the first process of a PID namespace ends, the kernel ends the daemons and their jobs.
    command = shlex.split("setpriv --pdeathsig KILL unshare --net --uts --pid --mount-proc --kill-child bash -ec")
    with (
        (folder / f"{name}.log").open("w") as log,
        subprocess.Popen([*command, script], cwd=folder, stdout=log, stderr=log) as node,
    ):
        try:
            wait_for(lambda: not Path(f"/proc/{node.pid}/ns/net").samefile(f"/proc/{os.getpid()}/ns/net"), 60)
            yield node.pid
        finally:
            node.kill()
