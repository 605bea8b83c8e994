"""One launch runs many kernels, however the pool runs its workers."""

import subprocess
from pathlib import Path

import pytest

import tvm_ep
from benchmarks.many_cores import trace
from tests.support import check, parse, random

NATIVE = Path(tvm_ep.__file__).parent / "runtime" / "native"


@pytest.fixture(scope="module")
def launching(tmp_path_factory):
    """Runs `launching.c`, under ThreadSanitizer if that works here.

    The sanitizer judges by C's model of memory, and so finds what only a weaker CPU would show.
    """
    program = tmp_path_factory.mktemp("launching") / "launching"
    sources = Path(__file__).with_name("launching.c"), NATIVE / "loader" / "launch.c"
    host = NATIVE / "host" / "linux.c", NATIVE / "host" / "problem.c"
    command = ["cc", "-O1", "-g", "-I", NATIVE, *sources, *host, "-o", program, "-lm", "-pthread"]
    if (
        subprocess.run([*command, "-fsanitize=thread"], check=False).returncode
        or not subprocess.run([program, "in turn"], capture_output=True, check=False).stdout
    ):
        subprocess.run(command, check=True)

    def run(pool):
        done = subprocess.run([program, pool], capture_output=True, timeout=120, check=False)
        assert done.returncode == 0, done.stderr.decode()
        mistakes, last_call, has_stopped, launches = map(int, done.stdout.split())
        assert mistakes == 0
        return last_call, bool(has_stopped), launches

    return run


@pytest.mark.linux
@pytest.mark.parametrize("pool", ["side by side", "late", "in turn"])
def test_each_task_runs_once_and_after_all_of_the_turn_before(launching, pool):
    last_call, has_stopped, launches = launching(pool)
    assert (last_call, has_stopped) == (299, False)
    assert pool != "in turn" or launches == 1


@pytest.mark.linux
def test_workers_do_not_wait_out_a_long_task(launching):
    last_call, _, launches = launching("slow")
    assert last_call == 299 and launches > 1


@pytest.mark.linux
def test_a_launch_stops_between_two_kernels(launching):
    assert launching("stopped")[:2] == (200, True)


def test_a_run_is_one_launch_of_no_more_workers_than_its_work_pays_for(executor):
    layers = " ".join(f"v{i + 1} = MatMul(v{i}, w)" for i in range(60))
    text = f"g (float[9, 64] table, int64[n] ids) => (v60) {{ v0 = Gather(table, ids) {layers} }}"
    model = parse(text, w=random(64, 64) / 8)
    runs = [
        {"table": random(9, 64), "ids": random(n, dtype="int64", high=9)} for n in (2, 40, 4000)
    ]
    session = check(model, *runs, threads=64, executor=executor)
    tiny, small, large = (trace(session, feeds, 64).workers.tolist() for feeds in runs)
    assert tiny == []
    assert len(small) == len(large) == 1 and small[0] <= 4 and large[0] > 32
