"""How soon Ctrl-C is obeyed, what idle workers cost, and throughput with too few cores."""

import multiprocessing
import signal
import threading
import time

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels.cpu.runtime.threads import usable_cores
from oarlock.nn import functional
from support.concurrency import in_thread

pytestmark = pytest.mark.usefixtures("thread_setting")


def many_matmuls(x):
    y = corner = x[:512, :512]
    for _ in range(4):
        corner = oarlock.concat([corner, corner])
    for _ in range(300):
        corner = (corner @ y).tanh()
    return corner


def endless_loop(x):
    return static.nn.while_loop(lambda y: y < 1, lambda y: [y * 2], [x[0, 0]])[0]


LONG = {
    "300 matmuls": many_matmuls,
    "one matmul": lambda x: x @ x,
    "one convolution": lambda x: functional.conv2d(
        x.reshape([-1, 256, 64, 64]), oarlock.ones([256, 256, 7, 7])
    ),
    "one sum": lambda x: (x[:16].reshape([-1, 1]) * x[:16].reshape([-1])).tanh().sum(),
    "a loop": endless_loop,
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", LONG)
def test_ctrl_c_is_obeyed_in_well_under_a_second(name, threads, report):
    oarlock.set_num_threads(threads)
    result, feed = LONG[name](static.data("x", [8192, 8192])), {"x": np.zeros((8192, 8192), "float32")}
    main, delays = threading.get_ident(), []

    def send(seconds):
        time.sleep(seconds)
        sent = time.perf_counter()
        signal.pthread_kill(main, signal.SIGINT)
        return sent

    # The first ones may come while it plans and compiles.
    for seconds in (0.05, 1.0, 0.31, 0.47, 0.63, 0.79):
        with pytest.raises(KeyboardInterrupt):
            sender = in_thread(send, seconds)
            static.Executor("cpu").run(feed=feed, fetch_list=[result])
        delays.append(time.perf_counter() - sender.result())
    report(f"{name}, {threads} threads: stops within {max(delays) * 1000:.0f} ms")
    assert max(delays) < 0.75


def training_step(width):
    """Of a net with two hidden layers, in a scope of its own."""
    scope, executor = static.Scope(), static.Executor("cpu")
    with static.program_guard(program := static.Program(), startup := static.Program()):
        y = static.data("x", [128, width])
        for _ in range(3):
            y = static.nn.fc(y, width, activation="tanh")
        oarlock.optimizer.SGD(0.01).minimize(y.square().mean())
    executor.run(startup, scope=scope)
    feed = {"x": np.random.default_rng(0).random((128, width), "float32")}
    for _ in range(5):
        executor.run(program, feed, scope=scope)
    return lambda: executor.run(program, feed, scope=scope)


def test_idle_workers_use_no_cpu(report):
    oarlock.set_num_threads(8)
    training_step(512)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(3)
    used = time.process_time() - before
    report(f"7 idle workers: {used * 1000:.2f} ms of CPU in 3 s")
    assert used < 0.01


@pytest.mark.parametrize("width", [64, 512])
@pytest.mark.parametrize("kind", ["processes", "threads"])
@pytest.mark.parametrize("crowding", [1, 2, 4])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_throughput_does_not_collapse_with_too_few_cores(crowding, kind, width, report):
    """Callers that each use every core, against as many that each use one. Rounds of the two alternate."""
    cores, context = usable_cores(), multiprocessing.get_context("fork")
    callers = crowding * cores
    steps, rates = [training_step(width) for _ in range(callers)], {1: [], cores: []}

    def work(step, start, counts):
        for _ in range(4):
            step()
        start.wait()
        end, count = time.perf_counter() + 0.4, 0
        while time.perf_counter() < end:
            step()
            count += 1
        counts.put(count)

    for threads in [1, cores] * 5:
        oarlock.set_num_threads(threads)
        start, counts = context.Barrier(callers), context.SimpleQueue()
        make = context.Process if kind == "processes" else threading.Thread
        workers = [make(target=work, args=(step, start, counts)) for step in steps]
        for worker in workers:
            worker.start()
        rates[threads].append(sum(counts.get() for _ in workers) / 0.4)
        for worker in workers:
            worker.join()
    crowded, single = np.median(rates[cores]), np.median(rates[1])
    report(
        f"{callers} {kind}, width {width}: {crowded:.0f} steps/s, {crowded / single:.2f} of single-threaded"
    )
    assert crowded > 0.6 * single
