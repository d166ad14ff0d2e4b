"""Forks, exits and thread counts, each in an interpreter of its own."""

import pytest
from serving_models import branching, counting, run_script

FORK = """
    def in_child(work):
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(0 if work() else 1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize("streams", [1, 3])
def test_an_executor_works_on_both_sides_of_a_fork(tmp_path, streams):
    script = """
    x = np.random.default_rng(0).random((200, 200), np.float32)
    executor = gk.Executor(model, 3, stream_pool=gk.StreamPool(1))
    expected = executor.run([x])["y2"]

    def right():
        runs = executor.run([x]), executor.submit([x]).result()
        return all(np.array_equal(results["y2"], expected) for results in runs)

    def keep_running():
        while not done:
            verdicts.add(right())

    print(right(), in_child(right))
    done, verdicts = False, {True}
    (thread := threading.Thread(target=keep_running)).start()
    print(*{in_child(lambda: right() and not executor.close()) for _ in range(12)})
    done = True
    thread.join()
    print(all(verdicts), right())
    """
    assert run_script(branching(streams), tmp_path, FORK + script) == ["True", "0", "0", "True", "True"]


def test_work_in_flight_at_a_fork_stays_with_the_parent(tmp_path):
    script = """
    executor = gk.Executor(model, 2)
    endless, queued = executor.submit([1 << 62]), executor.submit([2])
    time.sleep(0.05)
    print(in_child(lambda: executor.submit([3]).result()["y1"] == 6 and not executor.close()))
    print(endless.cancel(), queued.result()["y1"])
    """
    assert run_script(counting(2), tmp_path, FORK + script) == ["0", "True", "4"]


def test_the_interpreter_exits_with_endless_runs_in_flight(tmp_path):
    script = """
    idle, busy = gk.Executor(model, 2), gk.Executor(model, 3, stream_pool=gk.StreamPool(1))
    busy.submit([1 << 62]), busy.submit([1 << 62])
    threading.Thread(target=model.run, args=([1 << 62],), daemon=True).start()
    time.sleep(0.05)
    print(idle.run([3])["y1"])
    """
    assert run_script(counting(2), tmp_path, script) == ["6"]


def test_executors_share_workers(tmp_path):
    script = """
    before = len(os.listdir("/proc/self/task"))
    executors = [gk.Executor(gk.load(sys.argv[1]), threads) for threads in (3, 2, 3, 3, 1) * 4]
    for executor in executors:
        executor.run([np.ones((200, 200), np.float32)])
    print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_script(branching(), tmp_path, script) == ["2"]
