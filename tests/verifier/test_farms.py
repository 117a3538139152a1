"""A master and its workers: the reduced search is complete, or finds the fault, or says why not."""

import re
import textwrap

import pytest
from simulating import kinds, verify, write

from mpiad.mpi_model import polling
from mpiad.scripts import Script
from mpiad.verifier import scripts, search
from mpiad.verifier.search import Budget

# Results come back with their task, and each gets the next task or the end as its answer.
PUSH = """
    status, tasks, results = MPI.Status(), list(range(TASKS)), []
    if rank == 0:
        order, served = [], [0] * size
        for worker in range(1, size):
            comm.send(tasks[worker - 1], worker)
        following = size - 1
        while len(results) < len(tasks):
            task, result = comm.recv(source=MPI.ANY_SOURCE, status=status)
            worker = status.Get_source()
            results.append(result)
            order.append(worker)
            served[worker] += 1
            MASTER
            if following < len(tasks):
                comm.send(tasks[following], worker)
                following += 1
            else:
                comm.send(None, worker)
        assert sorted(results) == [task * task for task in tasks]
        AFTERWARDS
    else:
        done = 0
        while (task := comm.recv(source=0)) is not None:
            done += 1
            WORKER
            comm.send((task, task * task), 0)
    """

CORRECT = {
    "tags that say what a message is": """
        from enum import IntEnum
        Tag = IntEnum("Tag", "READY DONE EXIT START")
        status = MPI.Status()
        def master(tasks):
            given, closed, best = 0, 0, 0
            while closed < size - 1:
                data = comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG, status=status)
                source, tag = status.Get_source(), status.Get_tag()
                if tag == Tag.READY:
                    if given < len(tasks):
                        comm.send(tasks[given], dest=source, tag=Tag.START)
                        given += 1
                    else:
                        comm.send(None, dest=source, tag=Tag.EXIT)
                elif tag == Tag.DONE:
                    if data > best: best = data
                elif tag == Tag.EXIT:
                    closed += 1
                else:
                    raise ValueError(tag)
            return best
        def worker():
            while True:
                comm.send(None, dest=0, tag=Tag.READY)
                task = comm.recv(source=0, tag=MPI.ANY_TAG, status=status)
                if status.Get_tag() == Tag.EXIT: break
                time.sleep(np.random.rand())
                comm.send(task**2, dest=0, tag=Tag.DONE)
            comm.send(None, dest=0, tag=Tag.EXIT)
        best = master(range(TASKS)) if rank == 0 else worker()
        assert comm.gather(best) in (None, [(TASKS - 1) ** 2] + [None] * (size - 1))
        """,
    "workers that ask, and give their rank": """
        if comm.Get_rank() == 0:
            results = {}
            for task in [*range(TASKS), *[None] * (size - 1)]:
                worker, index, value = comm.recv()
                if index is not None: results[index] = value
                comm.send(task, worker)
            assert results == {task: task + 0.5 for task in range(TASKS)}
        else:
            comm.send((rank, None, None), 0)
            while True:
                task = comm.recv()
                if task is None: break
                comm.send((rank, task, task + 0.5), 0)
        comm.Barrier()
        """,
    "buffers, with the task as the tag": """
        STOP, status = 1000, MPI.Status()
        rows, sums = np.random.rand(TASKS, 4), np.zeros(TASKS)
        if rank == 0:
            for row in range(size - 1): comm.Send(rows[row], row + 1, row)
            row = size - 1
            for _ in range(TASKS):
                comm.Recv(b[:1], status=status)
                sums[status.tag] = b[0]
                if row < TASKS: comm.Send(rows[row], status.source, row)
                else: comm.Send(b[:0], status.source, STOP)
                row += 1
            assert np.allclose(sums, rows.sum(1))
        else:
            while True:
                comm.Recv(b, 0, status=status)
                if status.tag == STOP: break
                comm.Send(np.array([b.sum()]), 0, status.tag)
        """,
    "a class with a queue": """
        import collections
        class Master:
            def __init__(self, comm, tasks):
                self.comm, self.queue = comm, collections.deque(tasks)
                self.busy, self.total = {}, 0.0
            def give(self, worker):
                if not self.queue:
                    return self.comm.send(-1, worker)
                self.busy[worker] = task = self.queue.popleft()
                self.comm.send(task, worker)
            def run(self):
                status = MPI.Status()
                for worker in range(1, self.comm.size): self.give(worker)
                while self.busy:
                    self.comm.probe(status=status)
                    self.total += self.comm.recv(source=status.source)
                    del self.busy[status.source]
                    self.give(status.source)
                return self.total
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        if rank == 0:
            total = Master(comm, range(TASKS)).run()
            assert abs(total - sum(fib(n % 5) / 7 for n in range(TASKS))) < 1e-9
        else:
            task = comm.recv(source=0)
            while task >= 0:
                try: value = fib(task % 5) / 7
                except ArithmeticError: value = 0
                comm.isend(value, 0).wait()
                task = comm.recv(source=0)
        """,
    "functions, and requests paired with their workers": """
        def master(queue):
            pending = []
            for worker in range(1, size):
                comm.send(queue.pop(), worker)
                pending.append((worker, comm.irecv(source=worker)))
            while pending:
                place, _ = MPI.Request.waitany([request for _, request in pending])
                worker, _ = pending.pop(place)
                if queue: pending.append((worker, comm.irecv(source=worker)))
                comm.send(queue.pop() if queue else None, worker)
        def worker():
            while (task := comm.recv(source=0)) is not None: comm.send(task, 0)
        def main():
            worker() if rank else master(list(range(TASKS)))
        if __name__ == "__main__": main()
        """,
    "buffers and Waitany until no request is left": """
        rooms, requests, total = np.zeros((size, 1)), [MPI.REQUEST_NULL] * size, 0
        def give(worker, task):
            comm.Send(np.full(4, task if task < TASKS else -1, float), worker)
            if task < TASKS: requests[worker] = comm.Irecv(rooms[worker], worker)
        if rank == 0:
            for task in range(size - 1): give(task + 1, task)
            while (worker := MPI.Request.Waitany(requests)) != MPI.UNDEFINED:
                total, task = total + rooms[worker, 0], task + 1
                give(worker, task)
            assert total == sum(range(TASKS))
        while rank:
            comm.Irecv(b, 0).Wait()
            if b[0] < 0: break
            comm.Send(b[:1], 0)
        """,
    "a receive for each task, all posted at once": """
        if rank == 0: MPI.Request.waitall([comm.irecv() for _ in range(TASKS)])
        else: [comm.send(task, 0) for task in range(rank - 1, TASKS, size - 1)]
        """,
    "a sum over a generator": """
        if rank == 0: assert sum(comm.recv() for _ in range(TASKS)) == sum(range(TASKS))
        else: [comm.send(task, 0) for task in range(rank - 1, TASKS, size - 1)]
        """,
    "several messages from each": """
        if rank == 0: assert sorted([comm.recv() for _ in range(3 * size - 3)])[-1] == size - 1
        else: [comm.send(rank, 0) for _ in range(3)]
        """,
}


# A loop that gives `worker`, `task` and `result`. SERVE answers, and sets `is_stopped`.
NONBLOCKING = {
    "polling any source": """
        while active:
            while not comm.Iprobe(status=status): time.sleep(0.01)
            task, result = comm.recv(source=(worker := status.source))
            SERVE
        """,
    "polling each worker": """
        while active:
            for worker in range(1, size):
                if not comm.iprobe(source=worker): continue
                task, result = comm.recv(source=worker)
                SERVE
        """,
    "matched probes": """
        while active:
            if message := comm.improbe(status=status):
                (task, result), worker = message.recv(), status.source
                SERVE
        """,
    "one receive at a time, and the last cancelled": """
        request = comm.irecv()
        while active:
            is_done, message = request.test(status)
            if is_done:
                (task, result), worker, request = message, status.source, comm.irecv()
                SERVE
        request.Cancel()
        request.wait()
        """,
    "waitany on a request for each worker": """
        requests = [comm.irecv(source=worker) for worker in range(1, size)]
        while active:
            place, (task, result) = MPI.Request.waitany(requests)
            worker = place + 1
            SERVE
            if not is_stopped: requests[place] = comm.irecv(source=worker)
        """,
    "waitany on lists that change their order": """
        workers = list(range(1, size))
        requests = [comm.irecv(source=worker) for worker in workers]
        while requests:
            place, (task, result) = MPI.Request.waitany(requests)
            worker = workers.pop(place)
            del requests[place]
            SERVE
            if not is_stopped:
                requests.append(comm.irecv(source=worker))
                workers.append(worker)
        """,
    "a test of each request": """
        pending = {worker: comm.irecv(source=worker) for worker in range(1, size)}
        while pending:
            for worker, request in list(pending.items()):
                is_done, message = request.test()
                if not is_done: continue
                task, result = message
                SERVE
                if is_stopped: del pending[worker]
                else: pending[worker] = comm.irecv(source=worker)
        """,
    "waitany on a dict that changes its order": """
        pending = {worker: comm.irecv(source=worker) for worker in range(1, size)}
        while pending:
            place, (task, result) = MPI.Request.waitany(list(pending.values()))
            worker = list(pending)[place]
            del pending[worker]
            SERVE
            if not is_stopped: pending[worker] = comm.irecv(source=worker)
        """,
    "a master that works between its polls": """
        while active:
            if comm.Iprobe(status=status):
                task, result = comm.recv(source=(worker := status.source))
                SERVE
            elif following < TASKS:
                results[following] = following**2
                following += 1
        """,
}
SERVE = """\
results[task] = result
is_stopped = following == TASKS
if not (SKIPPED): comm.send(None if is_stopped else following, worker)
following, active = following + (not is_stopped), active - is_stopped"""
SERVED = """
status, results, following, active = MPI.Status(), {}, size - 1, size - 1
if rank == 0:
    for worker in range(1, size): comm.send(worker - 1, worker)
    LOOP
    assert results == {task: task**2 for task in range(TASKS)}
else:
    while (task := comm.irecv(source=0).wait()) is not None:
        comm.send((task, task**2), 0)
"""


def nonblocking(name, skipped="False"):
    def filled(text, marker, lines):
        return re.sub(f"( *){marker}", lambda found: textwrap.indent(lines, found[1]), text)

    loop = filled(textwrap.dedent(NONBLOCKING[name]), "SERVE", SERVE.replace("SKIPPED", skipped))
    return filled(SERVED, "LOOP", loop)


def push(master="pass", worker="pass", afterwards="pass"):
    body = PUSH.replace("MASTER", master).replace("WORKER", worker)
    return body.replace("AFTERWARDS", afterwards)


def farm(folder, body, ranks=5, tasks=12, runs=1000):
    return verify(folder, ranks, f"TASKS = {tasks}\n" + textwrap.dedent(body), runs)


def test_seven_workers_and_32_tasks(tmp_path):
    report = farm(tmp_path, push(), ranks=8, tasks=32)
    assert report.ok and report.runs < 50, str(report)
    assert "stand for every order" in str(report)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_farm_is_complete(name, tmp_path):
    report = farm(tmp_path, CORRECT[name])
    assert report.ok and report.is_reduced and report.runs < 60, str(report)


@pytest.mark.parametrize("name", NONBLOCKING)
def test_a_farm_that_polls_or_waits_for_requests(name, tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "_POLLS", 100)
    monkeypatch.setattr(polling, "_ENOUGH_POLLS", 10)
    monkeypatch.setattr(search, "_SECONDS_AFTER_A_FINDING", 0)
    report = farm(tmp_path, nonblocking(name), ranks=4, tasks=9)
    assert report.ok and report.is_reduced and report.runs < 50, str(report)
    faulty = nonblocking(name, skipped="worker == 2 and following == 6 and task == 1")
    report = scripts.verify(Script(str(write(tmp_path, f"TASKS = 8{faulty}"))), 4, Budget(100, 1e9))
    assert kinds(report) == {"deadlock"}, str(report)


def test_seven_workers_that_each_have_a_request(tmp_path):
    report = farm(tmp_path, nonblocking("waitany on a request for each worker"), ranks=8, tasks=32)
    # The workers can be stopped in 7! orders, and 140 is the fewest that leave each set by each.
    assert report.ok and 140 <= report.runs < 160, str(report)


@pytest.mark.parametrize("shown", ["worker", "list(pending)[0]", "list(pending.items())[0][0]"])
def test_a_dicts_keys_tell_workers_apart_only_if_their_numbers_are_used(shown, tmp_path):
    name, sizes = "waitany on a dict that changes its order", {"ranks": 4, "tasks": 8, "runs": 300}
    alike = farm(tmp_path, nonblocking(name), **sizes)
    apart = farm(tmp_path, nonblocking(name, f"pending and {shown} + following == 0"), **sizes)
    assert alike.ok and apart.ok and apart.is_reduced and alike.runs < apart.runs


def test_workers_that_poll(tmp_path):
    polls = "while not comm.Iprobe(0): time.sleep(1)"
    body = push().replace(
        "(task, task * task), 0)", f"(task, task * task), 0)\n            {polls}"
    )
    report = farm(tmp_path, body, ranks=4, tasks=9)
    assert report.ok and report.is_reduced, str(report)


def test_a_master_that_polls_may_need_buffering_in_one_order(tmp_path):
    body = """
        status, following, active = MPI.Status(), 0, size - 1
        while rank == 0 and active:
            while not comm.Iprobe(tag=0, status=status): pass
            worker = status.source
            if comm.recv(source=worker, tag=0): comm.recv(source=worker, tag=1)
            following += 1
            active -= following > TASKS
            comm.send(None if following > TASKS else following, worker)
        task = 0
        while rank and task is not None:
            has_more = (rank, task) == (2, TASKS)
            if has_more: comm.send(0, 0, tag=1)
            comm.send(has_more, 0)
            task = comm.recv(source=0)
        """
    assert kinds(farm(tmp_path, body, ranks=4, tasks=6, runs=50)) == {"needs-buffering"}


def test_workers_that_are_stopped_by_number_are_told_apart(tmp_path):
    body = push(afterwards="for worker in range(1, size): comm.send(None, worker)")
    body = body.replace("else:\n                comm.send(None, worker)", "")
    report = farm(tmp_path, body)
    assert report.ok and report.is_reduced, str(report)


# Each goes wrong in one order out of very many, which is neither lopsided nor likely to be drawn.
RARE = {
    "a worker and a moment": push(master="if worker == 3 and following == 9: continue"),
    "a worker's count": push(worker="if done == 6 and rank == 2 and task == 10: break"),
    "a task that comes last": push(master="if task == 5 and len(results) == TASKS: continue"),
    "a sequence": push(master="if order[:6] == [4, 2, 2, 3, 1, 4]: continue"),
    "through an alias": push(master="same = served; same[1] == 5 == same[3] and comm.recv()"),
    "an assertion": push(afterwards="assert order[:6] != [4, 2, 2, 3, 1, 4]"),
    "a raise": push(master="if served[1:] == [1, 5, 2, 3]: raise ValueError"),
    "a tag": push(
        master="comm.sendrecv(0, 0, 0, source=0, recvtag=int(served[1:] == [1, 5, 2, 3]))"
    ),
    "a key": push(master="order[:6] == [4, 2, 2, 3, 1, 4] and results.pop()"),
    "a lambda": push(
        master="list(map(lambda _: order[:5] == [4, 2, 2, 3, 1] and tasks.pop(), 'x'))"
    ),
    "a caught error": push(
        master="try: 1 / (served[1:] != [1, 5, 2, 3])\n            except ArithmeticError: continue"
    ),
    "an alias from enumerate": """
        lists, order, status = [[]], [], MPI.Status()
        for _ in range(TASKS if rank == 0 else 0):
            comm.recv(status=status)
            order.append(status.source)
            for _, same in enumerate(lists): order[:6] == [4, 2, 2, 3, 1, 4] and same.append(0)
        if lists[0]: comm.recv()
        for _ in range(3 if rank else 0): comm.send(0, 0)
        """,
    "a send that needs buffering": push(
        master="if worker == 3 and following == 9: comm.send(0, 1, 7)"
    ).replace("comm.recv(source=0)", "comm.recv(source=0, tag=0)"),
}


@pytest.mark.parametrize("name", RARE)
def test_a_fault_in_a_rare_order_is_never_cleared(name, tmp_path):
    report = farm(tmp_path, RARE[name], runs=60)
    assert report.findings or "cannot stand for all, since" in str(report), str(report)
    assert "mpiad itself" not in str(report)


def test_the_states_lead_to_a_fault_that_no_sample_has(tmp_path):
    step = "first, second, third = second, third, worker\n            "
    body = push(master=step + "if (first, second, third, following) == (2, 1, 3, 8): continue")
    body = body.replace("order, served = [],", "first, second, third, order, served = 0, 0, 0, [],")
    report = farm(tmp_path, body, ranks=4, tasks=9, runs=150)
    assert kinds(report) == {"deadlock"}, str(report)


def test_a_random_stop_is_not_shown(tmp_path):
    report = farm(tmp_path, push(master="if np.random.rand() > 2: break"), runs=60)
    assert not report.findings and "later calls may depend on np" in str(report), str(report)
