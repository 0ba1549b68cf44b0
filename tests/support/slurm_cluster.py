"""A private SLURM cluster, on loopback or on the hosts of a Network. Its daemons and jobs run as the current user.

Each test file starts and stops its own, in a network namespace where one is allowed. `scripts/setup.sh slurm` installs
the daemons. Only .ci/run does that unasked, since the packages start services. Without them the tests that need a
cluster are skipped, and with CI=true they fail.
"""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from support.programs import ENVIRONMENT

PATH = os.environ["PATH"] + ":/usr/sbin"
PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "ip")
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")

# A job in the partition `urgent` pre-empts those in `shared`.
SETTINGS = """
ClusterName=lmsuite
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MailProg=/bin/true
MinJobAge=3600
ReturnToService=2
KillWait=10
GresTypes=gpu
NodeName=DEFAULT CPUs=32 RealMemory=64000 Gres=gpu:a100:4
{hosts}
PartitionName=DEFAULT Nodes=ALL MaxTime=INFINITE PriorityTier=1
PartitionName=shared Default=YES
PartitionName=urgent PreemptMode=OFF PriorityTier=2
"""
ON_LOOPBACK = """
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={}
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={}
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={}
"""
# The controller finds a silent node by itself, in seconds where the defaults take minutes.
ON_A_NETWORK = """
SlurmctldHost=login
SlurmdTimeout={}
MessageTimeout=5
NodeName=n[1-4]
"""

# SLURM resolves no address at all unless the machine has one besides 127.0.0.1.
NETWORK_HOLDER = ["sh", "-c", "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec cat"]
# How to make a network namespace and how to enter it: as root, and as any user.
NAMESPACES = (
    (["--net"], ["--net"]),
    (["--net", "--map-current-user", "--keep-caps"], ["--net", "--user", "--preserve-credentials"]),
)


def missing_programs():
    return [name for name in PROGRAMS if not shutil.which(name, path=PATH)]


def wait_until(event, describe, seconds=180):
    """Returns the first true value of event()."""
    deadline = time.monotonic() + seconds
    while not (value := event()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.1)
    return value


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Cluster(ExitStack):
    nodes: tuple[str, ...] = ("n1", "n2")

    def start(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # sockets need short paths
        # The caller may be in a job of a real cluster, or have defaults for one.
        foreign = ("SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_", "LMSUITE_SITE", "LMSUITE_SLURM", "HF_")
        self.environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith(foreign)}
        self.environment |= {"SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": PATH}
        self.prefix = self.leave_the_network()
        self.daemons, self.hurried = {}, set()
        self.write_settings()
        self.run("mungekey", "--create", f"--keyfile={self.folder}/munge.key")
        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self.start_daemon("munged", "munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files)
        wait_until((self.folder / "munge.socket").exists, self.daemon_logs)
        self.start_daemon("slurmctld", "slurmctld", "-D", "-c")
        for node in self.nodes:
            self.start_node(node)
        self.wait_until_idle()
        self.callback(self.cancel_all)

    def leave_the_network(self):
        """Returns a prefix for commands, which then reach nothing but each other. It is empty if that is forbidden."""
        for make, enter in NAMESPACES:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            holder = self.enter_context(
                subprocess.Popen(["unshare", *make, *NETWORK_HOLDER], env=self.environment, **pipes)
            )
            if holder.stdout.readline():
                return ["nsenter", f"--target={holder.pid}", *enter]
        return []

    def host_settings(self):
        return ON_LOOPBACK.format(*free_ports(3))

    def prefix_of(self, daemon):
        return self.prefix

    def write_settings(self):
        settings = SETTINGS.format(folder=self.folder, user=getpass.getuser(), hosts=self.host_settings())
        (self.folder / "slurm.conf").write_text(settings)
        for number, device in enumerate(("null", "zero", "random", "urandom")):  # a GPU must be a character device
            (self.folder / f"gpu{number}").symlink_to(f"/dev/{device}")
        (self.folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={self.folder}/gpu[0-3]\n")

    def start_daemon(self, name, *command):
        with open(self.folder / f"{name}.log", "w") as log:
            daemon = subprocess.Popen([*self.prefix_of(name), *command], env=self.environment, stdout=log, stderr=log)
        self.daemons[name] = self.enter_context(daemon)
        self.callback(daemon.terminate)

    def start_node(self, node):
        shutil.rmtree(self.folder / node, ignore_errors=True)
        (self.folder / node).mkdir()
        self.start_daemon(node, "slurmd", "-D", "-N", node)

    def kill_node(self, node):
        """The controller is told, since it would take minutes to notice."""
        self.daemons[node].kill()
        self.daemons[node].wait()
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def daemon_logs(self):
        return "\n".join(f"{log.name}:\n{log.read_text()[-3000:]}" for log in self.folder.glob("*.log"))

    def run(self, *command, status=0, env=None, **options):
        """A status of None allows any."""
        result = subprocess.run(
            [*self.prefix, *map(str, command)],
            env=self.environment | {name: str(value) for name, value in (env or {}).items()},
            capture_output=True,
            text=True,
            timeout=300,
            **options,
        )
        assert status in (None, result.returncode), f"{command} gave {result.returncode}:\n{result.stderr}"
        return result

    def wait_until_idle(self):
        def states():
            assert all(daemon.poll() is None for daemon in self.daemons.values()), self.daemon_logs()
            return self.run("sinfo", "--noheader", "--partition=urgent", "--format=%D %t", status=None).stdout

        wait_until(lambda: states() == f"{len(self.nodes)} idle\n", self.daemon_logs)

    def jobs(self, *selection):
        """The id, name, state, reason and restart count of each job, or of each task of an array."""
        fields = ("JobID", "Name", "State", "Reason", "RestartCnt")
        columns = ",".join(f"{field}:|" for field in fields)
        lines = self.run("squeue", "--noheader", "--array", f"--Format={columns}", *selection).stdout.splitlines()
        return [dict(zip(fields, line.split("|"), strict=False)) for line in lines]

    def hurry(self):
        """SLURM makes a requeued job wait for some seconds. Its node refuses it in the second that it left."""
        for job in self.jobs("--states=PENDING"):
            if job["Reason"] == "BeginTime" and (start := (job["JobID"], job["RestartCnt"])) not in self.hurried:
                self.hurried.add(start)
                self.run("scontrol", "update", f"JobId={job['JobID']}", "StartTime=now+1", status=None)

    def wait_for_all_jobs(self):
        wait_until(lambda: self.hurry() or not self.jobs(), lambda: str(self.jobs()))

    def cancel_all(self):
        self.run("scancel", "--me")
        wait_until(lambda: not self.jobs(), self.daemon_logs)


class NetworkedCluster(Cluster):
    """Its controller and its commands run on the network's login node, and a slurmd on each host."""

    nodes = ("n1", "n2", "n3", "n4")

    def __init__(self, network, node_timeout):
        super().__init__()
        self.network, self.node_timeout = network, node_timeout

    def leave_the_network(self):
        self.environment |= self.network.transport
        return self.network.on("login")

    def write_settings(self):
        """A host's /sys has no cgroups. Nothing here uses them, but slurmd would fail to detect their version."""
        super().write_settings()
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")

    def host_settings(self):
        return ON_A_NETWORK.format(self.node_timeout)

    def prefix_of(self, daemon):
        return self.network.on(daemon) if daemon in self.nodes else self.prefix
