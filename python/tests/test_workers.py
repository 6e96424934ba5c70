import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

TRAIN = [
    "-m",
    "isobit",
    "train",
    "--data=data.txt",
    "--model=random:tiny",
    "--batch=7",
    "--seq=8",
]
TRAIN += ["--lr=1e-3", "--steps=50", "--checkpoint-every=10", "--json", "--no-energy"]
KINDS = {"full": [], "lora": ["--lora=4"]}
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
MIXED = [
    ["--threads=1"],
    ["--backend=reference", "--group=1"],
    ["--isa=scalar", "--threads=2", "--recompute"],
    ["--backend=wgpu"],
    ["--backend=cuda"],
]
SCRIPT = """
import isobit, sys
trainer = isobit.Trainer(isobit.Model("random:tiny"), batch=3, tokens=8, lora=2)
for step in range(3):
    batch = [isobit.Sequence(range(step + n, step + 2 * n)) for n in (2, 9, 5)]
    report = trainer.step(batch)
trainer.check_workers()
sys.stdout.write(f"{trainer.hash()} {report.logprobs}\\n")
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Machines:
    """Starts workers in a folder, and leaves none running."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        (folder / "data.txt").write_text(
            "The quick brown fox jumps over the lazy dog. " * 5
        )

    def start(self, *arguments, before=(), **variables):
        process = subprocess.Popen(
            [*before, sys.executable, *arguments],
            cwd=self.folder,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def workers(self, flags, own_flags):
        """Each has its own flags, and the variables that torchrun would give it."""
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(len(own_flags)),
        }
        return [
            self.start(*TRAIN, *flags, *own, RANK=str(rank), **shared)
            for rank, own in enumerate(own_flags)
        ]

    def torchrun(self, count, *arguments):
        return self.start(
            *TORCHRUN,
            f"--master-port={free_port()}",
            f"--nproc-per-node={count}",
            *arguments,
        )

    def alone(self, flags):
        return hash_of([self.start(*TRAIN, *flags, "-oalone", "--overwrite")])

    def wait_for_checkpoint(self):
        deadline = time.monotonic() + 120
        while not (self.folder / "shared/checkpoint.isobit").exists():
            assert time.monotonic() < deadline
            time.sleep(0.005)


@pytest.fixture
def machines(tmp_path):
    machines = Machines(tmp_path)
    yield machines
    for process in machines.started:
        if process.poll() is None:
            process.terminate()
            process.communicate(timeout=60)


def finish(process, code=0):
    output, errors = process.communicate(timeout=400)
    assert process.returncode == code, errors
    return output, errors


def hash_of(processes):
    """Only the first prints."""
    first, *others = [finish(process)[0] for process in processes]
    assert not any(others)
    return json.loads(first)["hash"]


def test_torchrun_gives_the_hash_and_the_files_of_one_machine(machines):
    flags = ["--lora=4", "--validation=data.txt"]
    expected = machines.alone([*flags, "--receipt=alone.json"])
    assert (
        hash_of(
            [machines.torchrun(2, *TRAIN, *flags, "-oshared", "--receipt=shared.json")]
        )
        == expected
    )
    for name in ["{}.json", "{}/checkpoint.isobit", "{}/adapter_model.safetensors"]:
        alone, shared = (
            machines.folder / name.format(run) for run in ("alone", "shared")
        )
        assert alone.read_bytes() == shared.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [2, 3, 5])
def test_mixed_backends_with_uneven_shares_give_one_hash(machines, kind, count):
    workers = machines.workers([*KINDS[kind], "-oshared"], MIXED[:count])
    assert hash_of(workers) == machines.alone(KINDS[kind])


@pytest.mark.parametrize("kind", ["full", pytest.param("lora", marks=pytest.mark.slow)])
def test_after_a_kill_the_run_resumes_on_another_number_of_workers(machines, kind):
    flags = [*KINDS[kind], "-oshared"]
    workers = machines.workers(flags, MIXED[:3])
    machines.wait_for_checkpoint()
    workers[1].kill()
    assert "has stopped or cannot be reached" in finish(workers[0], code=2)[1]
    finish(workers[2], code=2)
    assert not (machines.folder / "shared/model.safetensors").exists()
    resumed = machines.workers([*flags, "--resume"], [["--threads=1"]] * 2)
    assert hash_of(resumed) == machines.alone(KINDS[kind])


@pytest.mark.slow
def test_stopping_torchrun_saves_the_step_that_all_have_reached(machines):
    launcher = machines.torchrun(2, *TRAIN, "-oshared", "--backend=reference")
    machines.wait_for_checkpoint()
    launcher.send_signal(signal.SIGTERM)
    assert launcher.communicate(timeout=120)[1].count("saved step") == 1
    assert hash_of([machines.start(*TRAIN, "-oshared", "--resume")]) == machines.alone(
        []
    )


@pytest.mark.slow
def test_workers_with_other_data_are_refused_before_anything_is_written(machines):
    for worker in machines.workers(["-oshared"], [[], ["--seed=1"], []]):
        assert (
            "differ in the order of the data: worker 1 (" in finish(worker, code=2)[1]
        )
    assert not list(machines.folder.glob("shared/*"))


def test_the_same_script_trains_alike_alone_and_under_torchrun(machines):
    (machines.folder / "script.py").write_text(SCRIPT)
    expected, _ = finish(machines.start("script.py"))
    assert finish(machines.torchrun(2, "script.py"))[0] == 2 * expected


@pytest.fixture
def namespaces():
    """Two network namespaces, joined by a virtual cable and to nothing else."""
    names = [f"isobit{os.getpid()}{end}" for end in "ab"]

    def ip(line):
        return subprocess.run(
            ["ip", *line.split()], capture_output=True, text=True, check=False
        )

    lines = [f"netns add {name}" for name in names]
    lines.append(
        f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"
    )
    for number, name in enumerate(names, 1):
        lines.append(f"-n {name} address add 192.0.2.{number}/24 dev cable")
        lines += [f"-n {name} link set {device} up" for device in ("lo", "cable")]
    try:
        for line in lines:
            done = ip(line)
            assert done.returncode == 0, f"ip {line}: {done.stderr}"
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


@pytest.mark.slow
def test_workers_in_two_network_namespaces_give_one_hash(machines, namespaces):
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=192.0.2.1"]
    nodes = [
        machines.start(
            *launch,
            f"--node-rank={rank}",
            f"--nproc-per-node={2 - rank}",
            *TRAIN,
            "-oshared",
            *MIXED[rank],
            before=["ip", "netns", "exec", name],
            GLOO_SOCKET_IFNAME="cable",
        )
        for rank, name in enumerate(namespaces)
    ]
    assert hash_of(nodes) == machines.alone([])
