"""Runs on four hosts that share only a bridge and the files: what they send, and the loss of a link or a host.

A host is cut off, killed or frozen, in a step or in a save. The job must end within the watchdog's bound and name the
cause, and the same command must then end with the bytes of a run on one host. The interfaces' byte counters, which
include the packets' headers, are compared with the plan's bytes_between_nodes.
"""

import itertools
import json
import subprocess
from signal import SIGCONT, SIGKILL

import pytest
from support.host_faults import KINDS, check_cause, options_for, stop_in, strike
from support.network import HOSTS, LOGIN, tool
from support.programs import FULL, full_only, run
from support.rank_faults import EVERY, Fault, errors
from support.slurm_cluster import wait_until
from support.small_run import CONFIG, folder_bytes, metrics

LOSSES = list(itertools.product(KINDS, ("step", "save", "background"), ("n3", "n1")))


@pytest.fixture(scope="module")
def undisturbed(small, tmp_path_factory):
    """Its ranks share one host, so the network must change no bit either."""
    save_dir = tmp_path_factory.mktemp("undisturbed")
    small.train(save_dir, ranks=len(HOSTS), save_every=4, dropout=0.1)
    return save_dir


def lose_host(network, inject, arguments, log, kind, moment, host, ranks_per_host=1):
    """Runs the job until its launcher has ended. A lost host keeps the output open, so that goes to a file."""
    prefix = inject(stop_in(moment, HOSTS.index(host) * ranks_per_host))
    words = network.command("lm-train", *arguments, ranks_per_host=ranks_per_host, prefix=prefix)
    with log.open("w") as output:
        job = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=network.environment)
    strike(network, kind, host, log.read_text)
    wait_until(lambda: job.poll() is not None, log.read_text)
    assert job.returncode not in (0, 2, 75), log.read_text()
    check_cause(log.read_text(), kind, host, moment, ranks_per_host)


def wait_for_exits(network, hosts):
    wait_until(lambda: not any(network.states_of("lm-train", host) for host in hosts), lambda: f"{hosts} go on")


def check_same_bits(save_dir, undisturbed):
    assert metrics(save_dir) == metrics(undisturbed)
    assert folder_bytes(save_dir / "model_12") == folder_bytes(undisturbed / "model_12") != {}


@pytest.mark.parametrize(("kind", "moment", "host"), LOSSES if FULL else [("cut", "step", "n3")])
def test_a_lost_host_ends_the_job_and_changes_no_bit(small, network, inject, undisturbed, tmp_path, kind, moment, host):
    """No launcher can reach a rank that is cut off, so its own watchdog must end it, which takes 14 s more."""
    arguments = small.arguments(tmp_path / "run", options_for(moment) | {"dropout": 0.1})
    lose_host(network, inject, arguments, tmp_path / "log", kind, moment, host)
    wait_for_exits(network, [each for each in HOSTS if each != host or (kind == "cut" and FULL)])
    network.reboot(host)
    resumed = network.run("lm-train", *arguments).stderr
    assert "resuming from" in resumed
    check_cause(resumed, kind, host, moment)
    check_same_bits(tmp_path / "run", undisturbed)


@full_only
@pytest.mark.parametrize(("kind", "moment"), [("cut", "step"), ("freeze", "save"), ("freeze", "background")])
def test_a_spare_host_takes_over_from_a_first_rank_that_still_lives(
    small, network, inject, undisturbed, tmp_path, kind, moment
):
    """The old first rank has the lease. It is either still aborting, or wakes in its save once the run is over."""
    arguments = small.arguments(tmp_path / "run", options_for(moment) | {"dropout": 0.1})
    lose_host(network, inject, arguments, tmp_path / "log", kind, moment, "n1")
    assert "which has fallen silent" in network.run("lm-train", *arguments, hosts=(LOGIN, *HOSTS[1:])).stderr
    files = folder_bytes(tmp_path / "run")
    network.signal_all("n1", SIGCONT)
    wait_for_exits(network, HOSTS)
    assert folder_bytes(tmp_path / "run") == files
    check_same_bits(tmp_path / "run", undisturbed)


@full_only
@pytest.mark.parametrize(
    ("kind", "ranks_per_host", "sharding"), [("cut", 1, "optimizer"), ("freeze", 1, "full"), ("kill", 2, "hybrid")]
)
def test_a_sharded_run_outlives_a_host_too(small, network, inject, tmp_path, kind, ranks_per_host, sharding):
    options = options_for("totals") | {"sharding": sharding}
    network.run("lm-train", *small.arguments(tmp_path / "calm", options), ranks_per_host=ranks_per_host)
    arguments = small.arguments(tmp_path / "run", options)
    lose_host(network, inject, arguments, tmp_path / "log", kind, "totals", "n3", ranks_per_host)
    wait_for_exits(network, ("n1", "n2", "n4"))
    network.reboot("n3")
    assert "resuming from" in network.run("lm-train", *arguments, ranks_per_host=ranks_per_host).stderr
    check_same_bits(tmp_path / "run", tmp_path / "calm")


@full_only
def test_no_host_has_a_route_out_and_nothing_is_left_behind(network):
    for host in (*HOSTS, LOGIN):
        assert [route["dst"] for route in json.loads(network.ip(host, "route"))] == ["192.0.2.0/24"]
    with subprocess.Popen([*network.on("n2"), "sleep", "600"], env=network.environment) as stray:
        wait_until(lambda: network.states_of("sleep", "n2"), lambda: "it did not start")
        network.close()
    assert stray.returncode == -SIGKILL and not network.folder.exists()
    assert network.name not in tool("ip", "netns", "list")


def test_a_collective_crosses_the_network_while_the_ranks_do_not_call_mpi(network):
    network.run("unattended_all_reduce", hosts=HOSTS[:2])


@full_only
@pytest.mark.parametrize(("options", "status"), [({}, 0), ({"stop_after": 2, "sharding": "full"}, 75)], ids=str)
def test_a_job_ends_with_its_status_where_mpi_s_shutdown_hangs(small, network, inject, tmp_path, options, status):
    prefix = inject(Fault(EVERY, "finalize", 1, "hurry", 100), Fault(2, "finalize", 1, "hang"))
    words = network.command("lm-train", *small.arguments(tmp_path, options), prefix=prefix)
    result = subprocess.run(words, capture_output=True, text=True, env=network.environment, timeout=300)
    assert result.returncode == status and not errors(result.stderr), result.stderr
    assert "MPI's shutdown has not finished" in result.stderr
    wait_for_exits(network, HOSTS)


WIDER = CONFIG | {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4}
EARLY = {"optimizer": "galore_adamw", "rank": 32, "project_early": True, "grad_clipping": 0}
TRAFFIC = [
    (2, {"sharding": "hybrid"}),
    *itertools.product((1, 2), ({"sharding": mode} for mode in ("none", "optimizer", "full"))),
    (1, {"sharding": "hybrid", "shard_group_size": 2}),
    (2, {"sharding": "hybrid", "shard_group_size": 4}),
    (1, {"reduce_dtype": "bfloat16"}),
    (2, {"sharding": "hybrid", "reduce_dtype": "bfloat16"}),
    (1, {"sharding": "full", "reduce_dtype": "bfloat16", "dtype": "bfloat16"}),
    (1, EARLY),
]


@pytest.mark.parametrize(("ranks_per_host", "changes"), TRAFFIC if FULL else TRAFFIC[:1], ids=str)
def test_the_interfaces_count_the_plan_s_bytes_between_nodes(small, network, tmp_path, ranks_per_host, changes):
    """Two runs differ by two steps, so the start and the save cancel. Shared memory would leave the counters short."""
    (tmp_path / "model.json").write_text(json.dumps(WIDER))
    options = {"model_config": tmp_path / "model.json", "layout": "stream", "max_length": 16, "device": "cpu"}
    options |= {"total_batch_size": 8 * ranks_per_host, "batch_size": 1, "warmup_steps": 0} | changes
    totals = [sum(network.bytes_sent().values())]
    for steps in (1, 3):
        arguments = small.arguments(tmp_path / str(steps), options | {"num_training_steps": steps})
        network.run("lm-train", *arguments, ranks_per_host=ranks_per_host)
        totals.append(sum(network.bytes_sent().values()))
    counted = ((totals[2] - totals[1]) - (totals[1] - totals[0])) / (2 * len(HOSTS))
    cluster = [f"--nodes={len(HOSTS)}", f"--ranks_per_node={ranks_per_host}"]
    planned = json.loads(run("lm-train", *arguments, "--plan", "--json", *cluster).stdout)["bytes_between_nodes"]
    assert counted == pytest.approx(planned, rel=0.1)
