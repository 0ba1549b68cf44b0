"""slurm/pretrain.sh on a SLURM whose four nodes are hosts on a network. A job has three, and loses one of them."""

import itertools

import pytest
from support.host_faults import KINDS, check_cause, options_for, stop_in, strike
from support.network import HOSTS
from support.rank_faults import EVERY, LIBRARY, Fault, rules_of
from support.slurm_cluster import NetworkedCluster, missing_programs
from support.slurm_site import Site
from support.small_run import folder_bytes, metrics

THREE_NODES = ["--nodes=3", "--ntasks-per-node=1", "--gres=gpu:1"]
NODE_TIMEOUT = 30  # The watchdog must speak before SLURM ends the job.
LOSSES = [*itertools.product(KINDS, ("step", "save"), ["n3"]), *itertools.product(KINDS, ["step"], ["n1"])]


@pytest.fixture
def site(network, small, tmp_path):
    if missing := missing_programs():
        pytest.skip(f"needs {missing}: run scripts/setup.sh slurm")
    with NetworkedCluster(network, NODE_TIMEOUT) as cluster:
        cluster.start()
        site = Site(tmp_path, cluster)
        site.use_datasets_of(small)
        yield site
        for host in HOSTS:  # A frozen daemon would not take its SIGTERM.
            network.reboot(host)


@pytest.mark.parametrize(("kind", "moment", "host"), LOSSES)
def test_the_job_moves_to_the_spare_node_and_changes_no_bit(site, network, inject, kind, moment, host):
    """The first node runs the batch script too. The lost node stays lost, and nobody tells SLURM."""
    site.write_recipe("small", num_training_steps=8, total_batch_size=6, **options_for(moment))
    before = network.bytes_sent()
    site.sbatch("pretrain.sh", "--save_dir=calm", options=THREE_NODES).expect_end()
    weights = (site.folder / "calm/export/model.safetensors").stat().st_size
    assert all(network.bytes_sent()[each] - before[each] > 8 * weights for each in HOSTS[:3])

    inject(fault := stop_in(moment, HOSTS.index(host)))
    variables = {"LMSUITE_RANK_FAULTS": rules_of(fault), "LMSUITE_FIRED_FAULTS": inject.fired, "LD_PRELOAD": LIBRARY}
    site.set(f"[[ $SLURM_RESTART_COUNT ]] || export {' '.join(variables)}", **variables)
    job = site.sbatch("pretrain.sh", options=THREE_NODES)
    strike(network, kind, host, job.log)
    log = job.expect_end()
    check_cause(log, kind, host, moment)
    assert job.restarts() == 1 and job.starts()[-1] >= 4, log
    disturbed, calm = site.runs / "small", site.folder / "calm"
    assert metrics(disturbed) == metrics(calm)
    for folder in ("model_8", "export"):
        assert folder_bytes(disturbed / folder) == folder_bytes(calm / folder) != {}


def test_a_finished_job_is_not_requeued_when_mpi_s_shutdown_hangs(site):
    site.write_recipe("small", num_training_steps=2, total_batch_size=6)
    rules = rules_of(Fault(EVERY, "finalize", 1, "hurry", 100), Fault(1, "finalize", 1, "hang"))
    site.set("export LMSUITE_RANK_FAULTS LD_PRELOAD", LMSUITE_RANK_FAULTS=rules, LD_PRELOAD=LIBRARY)
    job = site.sbatch("pretrain.sh", options=THREE_NODES)
    log = job.expect_end()
    assert "lm-train: warning: MPI's shutdown has not finished" in log and job.restarts() == 0, log
    assert (site.runs / "small/export/model.safetensors").exists()
