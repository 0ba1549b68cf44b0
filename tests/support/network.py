"""Four hosts on this machine. Each is a network namespace with its own name and one interface, plugged into a bridge.

The bridge lives in a fifth namespace, the login node, which has no route out. The hosts share the file system, as a
cluster's do. The machine's own network is not touched.

MPICH runs over TCP between the hosts, which are removed even if the tests are killed. Without root, iproute2 or MPICH,
the tests that need them are skipped.
"""

import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from support.programs import ENVIRONMENT, command
from support.slurm_cluster import PATH, wait_until

LOGIN, HOSTS = "login", ("n1", "n2", "n3", "n4")
ADDRESSES = {host: f"192.0.2.{number}" for number, host in enumerate((*HOSTS, LOGIN), 1)}  # reserved for examples

# usage: on HOST COMMAND...
ON = """#!/bin/sh
host=$1 && shift
exec ip netns exec "{name}-$host" unshare --uts --ipc sh -ec '
    echo "$0" >/proc/sys/kernel/hostname
    mount --no-mtab --bind {folder}/hosts /etc/hosts
    mount --no-mtab --bind {folder}/nsswitch.conf /etc/nsswitch.conf
    exec "$@"' "$host" "$@"
"""
# This stands in for ssh. Like ssh, it learns of its command's end only while the host can be reached.
REMOTE_SHELL = """#!/bin/sh
host=$1 && shift
{folder}/on "$host" sh -c "$*" 2>&1 </dev/null | cat >&2
while [ -e "{folder}/$host.lost" ]; do sleep 0.1; done
"""
# This removes the hosts when its input closes, so also after the tests were killed.
JANITOR = """
trap '' INT TERM HUP
cat
for space; do
    while pids=$(ip netns pids "$space") && [ -n "$pids" ]; do kill -KILL $pids; sleep 0.05; done
    ip netns delete "$space"
done
rm -r "$0"
"""


class Unavailable(Exception):
    pass


def tool(*words):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, env={"PATH": PATH})
    if result.returncode != 0:
        raise Unavailable(f"`{shlex.join(result.args)}` failed: {result.stderr.strip()}")
    return result.stdout


class Network(ExitStack):
    # UCX and libfabric would see one kernel, and so use shared memory between the hosts.
    transport = (("UCX_TLS", "tcp,self"), ("UCX_NET_DEVICES", "eth0"), ("FI_PROVIDER", "tcp"))

    def start(self):
        """Raises Unavailable where the hosts cannot be made, as for any user but root."""
        if missing := [name for name in ("ip", "tc", "unshare", "mount") if not shutil.which(name, path=PATH)]:
            raise Unavailable(f"{missing[0]} is not installed")
        if "HYDRA" not in tool(command("lm-train", ranks=2)[0], "--version"):
            raise Unavailable("the launcher is not MPICH's")
        self.name = f"lmsuite-{os.getpid()}-{secrets.token_hex(4)}"
        self.folder = Path(tempfile.mkdtemp(prefix="hosts-"))
        self.environment = ENVIRONMENT | dict(self.transport) | {"PATH": PATH}
        janitor = ["sh", "-c", JANITOR, self.folder, *map(self.namespace, ADDRESSES)]
        options = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
        self.enter_context(subprocess.Popen(janitor, env={"PATH": PATH}, **options))
        self.write_files()
        for host in ADDRESSES:
            tool("ip", "netns", "add", self.namespace(host))
        self.ip(LOGIN, "link add eth0 address 02:00:00:00:00:01 type bridge")
        for host in HOSTS:
            self.ip(LOGIN, f"link add {host} master eth0 up type veth peer name eth0 netns {self.namespace(host)}")
        for host, address in ADDRESSES.items():
            for words in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                self.ip(host, words)
        tool(*self.on(LOGIN), "true")

    def write_files(self):
        names = "".join(f"{address} {host}\n" for host, address in ADDRESSES.items())
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        for name, script in (("on", ON), ("rsh", REMOTE_SHELL)):
            (self.folder / name).write_text(script.format(name=self.name, folder=shlex.quote(str(self.folder))))
            (self.folder / name).chmod(0o755)

    def namespace(self, host):
        return f"{self.name}-{host}"

    def ip(self, host, words):
        return tool("ip", "-json", "-netns", self.namespace(host), *words.split())

    def on(self, host):
        """Returns a prefix under which a command runs on this host."""
        return [str(self.folder / "on"), host]

    def command(self, program, *arguments, ranks_per_host=1, hosts=HOSTS, prefix=()):
        """mpiexec runs on the login node, and gives each host consecutive ranks."""
        launcher, *rest = command(program, *arguments, ranks=ranks_per_host * len(hosts), prefix=prefix)
        placement = ["-hosts", ",".join(hosts), "-ppn", str(ranks_per_host)]
        return [
            *self.on(LOGIN),
            launcher,
            "-launcher",
            "rsh",
            "-launcher-exec",
            f"{self.folder}/rsh",
            *placement,
            *rest,
        ]

    def run(self, program, *arguments, **placement):
        words = self.command(program, *arguments, **placement)
        result = subprocess.run(words, capture_output=True, text=True, env=self.environment, timeout=900)
        assert result.returncode == 0, f"{words} gave {result.returncode}:\n{result.stderr}"
        return result

    def bytes_sent(self):
        """Returns what each host's interface has sent so far, with the packets' headers."""
        links = {host: json.loads(self.ip(host, "-statistics link show eth0"))[0] for host in HOSTS}
        return {host: link["stats64"]["tx"]["bytes"] for host, link in links.items()}

    def limit_links(self, bytes_a_second):
        """Each host sends at most so fast. None lifts the limit."""
        bucket = f"tbf rate {round(8 * (bytes_a_second or 0))} burst 64kb limit 16mb"
        for host in HOSTS:
            qdisc = f"qdisc replace dev eth0 root {bucket if bytes_a_second else 'pfifo'}"
            tool("tc", "-netns", self.namespace(host), *qdisc.split())

    def processes(self, host):
        return [int(pid) for pid in tool("ip", "netns", "pids", self.namespace(host)).split()]

    def signal_all(self, host, number):
        for pid in self.processes(host):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def states_of(self, program, host):
        """Returns the letter of each such process's state, as ps shows it."""
        found = []
        for pid in self.processes(host):
            with suppress(OSError):
                name, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")
                found += [rest[0]] * name.endswith(f"({program}")
        return found

    def cut(self, host):
        """The bridge's port goes down, and no peer is told."""
        (self.folder / f"{host}.lost").touch()
        self.ip(LOGIN, f"link set {host} down")

    def freeze(self, host):
        """Every process stops, and the kernel still acknowledges packets."""
        self.signal_all(host, signal.SIGSTOP)

    def kill(self, host):
        """The link goes first, since a host that loses power closes no connection."""
        self.cut(host)
        self.freeze(host)
        self.signal_all(host, signal.SIGKILL)

    def reboot(self, host):
        wait_until(lambda: self.signal_all(host, signal.SIGKILL) or not self.processes(host), lambda: host)
        self.ip(LOGIN, f"link set {host} up")
        for each in ADDRESSES:
            self.ip(each, "neighbour flush all")
        (self.folder / f"{host}.lost").unlink(missing_ok=True)
