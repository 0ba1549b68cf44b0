"""slurm/download.sh, against a stand-in for the hub."""

import pytest
from support.hub import Hub
from support.sampling import sample
from support.slurm_site import c4_file
from support.small_run import folder_bytes

C4 = "/datasets/allenai/c4/resolve/main/en"
TRAIN = [f"c4-train.{number:05}-of-01024.json.gz" for number in range(3)]
VALIDATION = "c4-validation.00000-of-00008.json.gz"
FIRST, CONTENT = TRAIN[0], c4_file(0)
FILES = {f"c4/{name}": c4_file(seed) for seed, name in enumerate([*TRAIN, VALIDATION])}
FILES["t5-base/tokenizer.json"] = b'{"model": "made up"}' * 20


def path_on_hub(file):
    folder, name = file.split("/")
    return f"{C4}/{name}" if folder == "c4" else f"/google-t5/t5-base/resolve/main/{name}"


@pytest.fixture
def hub(login_node):
    with Hub({path_on_hub(file): content for file, content in FILES.items()}) as server:
        login_node.environment["HF_ENDPOINT"] = server.url
        login_node.set(TOKENIZER="", TRAIN_FILES=3, VALIDATION_FILES=1)
        login_node.replace_program("sleep", 'echo "$1" >>pauses')
        yield server
        server.shutdown()


def pauses(site):
    return [int(line) for line in (site.folder / "pauses").read_text().split()]


def test_a_subset_and_then_the_rest(login_node, hub):
    login_node.run("download.sh", "--train_files", 1, "--validation-files=1")
    assert folder_bytes(login_node.data) == {file: FILES[file] for file in FILES if file[3:] not in TRAIN[1:]}
    hub.requests.clear()
    login_node.run("download.sh")
    assert folder_bytes(login_node.data) == FILES
    assert {request["name"] for request in hub.requests} == set(TRAIN[1:])


def test_dropped_connections_resume_for_as_long_as_they_bring_bytes(login_node, hub):
    hub.faults["GET", FIRST] = ["drop"] * 8
    assert len(CONTENT) > 800
    login_node.run("download.sh")
    assert folder_bytes(login_node.data) == FILES
    assert hub.offsets(FIRST) == list(range(0, 900, 100))


@pytest.mark.parametrize(
    ("method", "faults", "waits"),
    [
        ("GET", ["flip"], [1]),
        ("GET", ["page"], [1]),
        ("HEAD", ["page"], [1]),
        ("GET", ["drop", "no ranges"], [0, 1]),
        ("GET", ["drop", "busy", "limit"], [0, 1, 258]),
        ("HEAD", ["limit", "retry after"], [258, 77]),
    ],
)
def test_a_passing_fault(login_node, hub, method, faults, waits):
    hub.faults[method, FIRST] = list(faults)
    login_node.run("download.sh")
    assert folder_bytes(login_node.data) == FILES
    assert pauses(login_node) == waits


@pytest.mark.parametrize(
    ("method", "name", "fault", "saying"),
    sample(
        [
            ("GET", FIRST, "flip", "does not have the hub's checksum"),
            ("GET", "tokenizer.json", "flip", "does not have the hub's checksum"),
            ("GET", FIRST, "page", "does not have the hub's checksum"),
            ("HEAD", FIRST, "page", "has no checksum"),
            ("GET", FIRST, "limit", "429"),
        ],
        every=2,
        first=1,
    ),
)
def test_a_lasting_fault_leaves_no_file(login_node, hub, method, name, fault, saying):
    hub.faults[method, name] = [fault] * 100
    last = login_node.run("download.sh", status=1).stderr.splitlines()[-1]
    assert name in last and saying in last and "run this again" in last
    assert not list(login_node.data.rglob(f"{name}*"))
    assert "download.sh" in login_node.run("tokenize.sh", status=2).stderr


@pytest.mark.parametrize(
    ("left", "offsets"),
    [(CONTENT[:300], [300]), (CONTENT, []), (b"x" * 300, [300, 0]), (CONTENT + b"x", [len(CONTENT) + 1, 0])],
    ids=["half", "whole", "damaged", "too long"],
)
def test_what_a_killed_download_left(login_node, hub, left, offsets):
    (login_node.data / "c4").mkdir(parents=True)
    (login_node.data / f"c4/{FIRST}.partial").write_bytes(left)
    login_node.run("download.sh")
    assert folder_bytes(login_node.data) == FILES
    assert hub.offsets(FIRST) == offsets


def test_a_missing_file_is_not_asked_for_again(login_node, hub):
    message = login_node.run("download.sh", "--train_files", 4, status=1).stderr.splitlines()[-1]
    assert "c4-train.00003-of-01024.json.gz" in message and "404" in message
    assert sum("00003" in request["name"] for request in hub.requests) == 1


def test_a_full_disk(login_node, hub):
    (login_node.data / "c4").mkdir(parents=True)
    login_node.set("trap '' XFSZ", "ulimit -f 0")
    assert "cannot be written" in login_node.run("download.sh", status=1).stderr.splitlines()[-1]
    assert len(hub.offsets("tokenizer.json")) == 1


def test_the_token_goes_only_to_the_hub(login_node, hub):
    login_node.environment["HF_TOKEN"] = "made-up"
    login_node.run("download.sh")
    tokens = {(request["host"], request["token"]) for request in hub.requests}
    assert tokens == {("127.0.0.1", "Bearer made-up"), ("localhost", None)}


def test_the_pipeline_downloads_first_and_once(login_node, hub):
    assert "download.sh" in login_node.run("pipeline.sh", "--dry_run").stderr
    assert not hub.requests and not login_node.data.exists() and not login_node.submitted()

    hub.faults["HEAD", TRAIN[2]] = ["busy"] * 6
    login_node.run("pipeline.sh", status=1)
    assert not login_node.submitted()
    assert login_node.run("pipeline.sh").stdout.split() == ["1", "2", "3"]
    assert folder_bytes(login_node.data) == FILES

    hub.requests.clear()
    login_node.run("pipeline.sh")
    assert not hub.requests


def test_the_pipeline_notices_a_subset_that_is_to_grow(login_node, hub, small):
    login_node.use_datasets_of(small)
    login_node.run("download.sh", "--train_files=1")
    assert "has 1 of C4's training files, not TRAIN_FILES=3" in login_node.run("pipeline.sh", "--dry_run").stderr

    hub.faults["HEAD", TRAIN[2]] = ["busy"] * 6
    login_node.run("download.sh", status=1)
    login_node.run("pipeline.sh", "--data_only")
    assert (login_node.data / "c4" / TRAIN[2]).exists()
    assert "warning" not in login_node.run("pipeline.sh", "--dry_run").stderr


@pytest.mark.parametrize("arguments", [["--train_files", 1025], ["--train_files"], ["--validation_files=0"], ["all"]])
def test_bad_options(login_node, hub, arguments):
    assert len(login_node.run("download.sh", *arguments, status=2).stderr.splitlines()) == 1
    assert not hub.requests
