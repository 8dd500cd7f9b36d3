import threading

from discovery.scheduler import Scheduler, backoff
from tests.support import wait_until


def test_tasks_run_when_due_unless_cancelled():
    scheduler, ran = Scheduler("test", max_threads=1), []
    gate = threading.Event()
    scheduler.call_soon(lambda: gate.wait(20))
    scheduler.call_later(0.5, lambda: ran.append("later"))
    scheduler.call_later(0.01, lambda: ran.append("cancelled")).cancel()
    scheduler.call_soon(lambda: 1 / 0)
    scheduler.call_soon(lambda: ran.append("soon"))
    gate.set()
    wait_until(lambda: "later" in ran)
    scheduler.close()
    assert ran == ["soon", "later"]


def test_a_task_that_blocks_delays_no_other_and_close_leaves_no_thread():
    scheduler, barrier = Scheduler("blocking", max_threads=4), threading.Barrier(5)
    for _ in range(4):
        scheduler.call_soon(barrier.wait)
    barrier.wait(20)
    scheduler.close(20)
    assert not [thread for thread in threading.enumerate() if thread.name == "discovery-blocking"]


def test_backoff_grows_and_is_capped_at_a_second():
    assert 0 < backoff(0) < backoff(3) < backoff(10**6) <= 1
