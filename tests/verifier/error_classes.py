"""Programs for each error class of the MPI Bugs Initiative and MPI-BugBench, on three ranks.

Each is a pair. Where it has `<<this || that>>`, the faulty program has the first text and the
correct one the second. They follow `simulating.PRELUDE` and `MORE`. An entry is the kind of finding
and the text.
"""

import re
import textwrap

MORE = """\
large, room = np.ones(1 << 15), np.zeros(1 << 15)
world = comm.Get_group()
"""
WINDOW = """
memory = np.zeros(4)
win = MPI.Win.Create(memory, 8, comm=comm)
"""


def on_a_window(body):
    return WINDOW + textwrap.dedent(body).strip() + "\nwin.Free()"


def variant(body, is_faulty):
    chosen = r"\1" if is_faulty else r"\2"
    return MORE + re.sub(r"<<(?! )(.*?) ?\|\| ?(.*?)>>", chosen, textwrap.dedent(body))


INVALID = "invalid-argument"
RACE = "buffer-race"
MISMATCH = "collective-mismatch"

# fmt: off
CLASSES = {
"Invalid parameter": {
    "communicator": (INVALID, """
        other = comm.Dup()
        <<other.Free(); other.Barrier() || other.Barrier(); other.Free()>>
        """),
    "rank": (INVALID, "comm.Sendrecv(a, <<rank + 1 || right>>, 0, b, left)"),
    "root": (INVALID, "comm.Bcast(a, <<size || size - 1>>)"),
    "negative tag": (INVALID, "comm.Sendrecv(a, right, <<-5 || 5>>, b, left)"),
    "tag above 32767": (INVALID, "comm.Sendrecv(a, right, <<32768 || 32767>>, b, left)"),
    "tag within TAG_UB": (INVALID, """
        comm.Sendrecv(a, right, <<40000 || min(40000, comm.Get_attr(MPI.TAG_UB))>>, b, left)
        """),
    "count": (INVALID, "comm.Bcast([a, <<5 || 4>>, MPI.DOUBLE])"),
    "null buffer": (INVALID, "comm.Bcast([<<None || a>>, 4, MPI.DOUBLE])"),
    "null datatype": (INVALID, "comm.Bcast([a, 4, MPI.<<DATATYPE_NULL || DOUBLE>>])"),
    "uncommitted datatype": (INVALID, """
        pair = MPI.DOUBLE.Create_contiguous(2)<<||.Commit()>>
        comm.Allgather([a, 1, pair], [np.zeros(6), 1, pair])
        """),
    "uncommitted datatype for blocks": (INVALID, """
        pair = MPI.DOUBLE.Create_contiguous(2)<<||.Commit()>>
        comm.Gatherv(a[:2], [np.zeros(6), [1, 1, 1], [0, 1, 2], pair])
        """),
    "datatype that overlaps itself": (INVALID, """
        twice = MPI.DOUBLE.Create_vector(2, 2, <<1 || 2>>).Commit()
        comm.Sendrecv(a, right, 0, [b, 1, twice], left)
        """),
    "operator": (INVALID, "comm.Allreduce(a, b, MPI.<<REPLACE || SUM>>)"),
    "freed operator": (INVALID, """
        op = MPI.Op.Create(lambda x, y, datatype: None)
        <<op.free() || pass>>
        comm.Allreduce(a, b, MPI.Op(op))
        """),
    "operator for another type": (INVALID, "comm.Allreduce(a, b, MPI.<<BAND || MAX>>)"),
    "color": (INVALID, "comm.Split(<<-7 || 7>>).Free()"),
    "dimensions": (INVALID, "comm.Create_cart([<<-1, -3 || 1, 3>>]).Free()"),
    "freed group": (INVALID, """
        copy = MPI.Group(world)
        <<world.free() || pass>>
        assert copy.size == size and copy.Incl([2]).rank in (0, MPI.UNDEFINED)
        """),
    "no room for the overhead of Bsend": (INVALID, """
        MPI.Attach_buffer(bytearray(large.nbytes<<|| + MPI.BSEND_OVERHEAD>>))
        comm.Bsend(large, right), comm.Recv(room, left), MPI.Detach_buffer()
        """),
    "size of a window": (INVALID, "MPI.Win.Allocate(<<-8 || 8>>, comm=comm).Free()"),
    "displacement": (INVALID, on_a_window("""
        win.Fence(), win.Put(a[:2], right, <<3 || 2>>), win.Fence()
        """)),
    "lock type": (INVALID, on_a_window("""
        win.Lock(right, <<0 || MPI.LOCK_SHARED>>), win.Unlock(right)
        """)),
    "operator of an Accumulate": (INVALID, on_a_window("""
        win.Fence(), win.Accumulate(a, 0, op=MPI.<<NO_OP || MAX>>), win.Fence()
        """)),
    "memory that is not attached": (INVALID, """
        win = MPI.Win.Create_dynamic(comm=comm)
        win.Attach(b)
        address = comm.sendrecv(MPI.Get_address(<<c || b>>), left, source=right)
        win.Fence(), win.Put(a, right, address), win.Fence()
        assert b[0] == 1
        win.Detach(b), win.Free()
        """),
},
"Resource leak": {
    "communicators in a loop": ("resource-leak", """
        for _ in range(<<1001 || 3>>): MPI.COMM_SELF.Dup()
        """),
    "request": ("leaked-request", """
        request = comm.Isend(a, right)
        comm.Recv(b, left)<<||, request.Wait()>>
        """),
    "matched message": ("unmatched-message", """
        comm.Isend(a, right).free()
        comm.Mprobe(left)<<||.Recv(b)>>
        comm.Barrier()
        """),
},
"Request lifecycle": {
    "missing wait": ("leaked-request", "comm.Ibcast(a)<<||.Wait()>>"),
    "missing start": ("deadlock", """
        request = comm.Send_init(a, right)
        <<pass || request.Start()>>
        comm.Recv(b, left), request.Wait(), request.free()
        """),
    "started twice": (INVALID, """
        request = comm.Recv_init(b, left)
        for _ in range(2): request.Start(), comm.Send(a, right)<<||, request.Wait()>>
        request.Free()
        """),
    "waited for through two copies": (INVALID, """
        request = comm.Irecv(b, left)
        copy = MPI.Request(request)
        comm.Send(a, right), copy.Wait()<<, request.Wait()||>>
        assert b[0] == 1 and copy == MPI.REQUEST_NULL and type(request) is MPI.Request
        """),
    "freed collective": (INVALID, "comm.Ibarrier().<<Free || Wait>>()"),
    "a new receive for each poll": ("leaked-request", """
        if rank == 0: comm.send(0, 1)
        if rank == 1:
            request = <<None || comm.irecv(source=0)>>
            while not (request or comm.irecv(source=0)).test()[0]: pass
        """),
    "open at Disconnect": (INVALID, """
        other = comm.Dup()
        request = other.Irecv(b, left)
        other.Send(a, right)
        <<other.Disconnect(), request.Wait() || request.Wait(), other.Free()>>
        """),
},
"Epoch lifecycle": {
    "no epoch": (INVALID, on_a_window("<<pass || win.Fence()>>; win.Put(a, right); win.Fence()")),
    "no closing fence": (INVALID, on_a_window("win.Fence(), win.Put(a, right)<<||, win.Fence()>>")),
    "after MODE_NOSUCCEED": (INVALID, on_a_window("""
        win.Fence(<<MPI.MODE_NOSUCCEED || MPI.MODE_NOPRECEDE>>), win.Get(b, right), win.Fence()
        """)),
    "another target's lock": (INVALID, on_a_window("""
        win.Lock(left), win.Put(a, <<right || left>>), win.Unlock(left)
        """)),
    "locked twice": (INVALID, on_a_window("win.Lock_all()<<, win.Lock(0)||>>, win.Unlock_all()")),
    "no lock to release": (INVALID, on_a_window("<<pass || win.Lock(rank)>>; win.Unlock(rank)")),
    "a lock within fences": (INVALID, on_a_window("""
        win.Fence(), win.Get(b, right)<<||, win.Fence()>>
        win.Lock(rank), win.Unlock(rank)
        """)),
    "never unlocked": ("leaked-request", WINDOW + textwrap.dedent("""
        win.Lock(right)<<||, win.Unlock(right), win.Free()>>
        """)),
    "no Complete": ("deadlock", on_a_window("""
        win.Post(world.Incl([left])), win.Start(world.Incl([right])), win.Put(a, right)
        <<pass || win.Complete()>>
        while not win.Test(): pass
        assert memory[3] == 1
        """)),
},
"Local concurrency": {
    "a send buffer is written": (RACE, """
        request = comm.Isend(a, right)
        <<a || c>>[0] = 7
        comm.Recv(b, left), request.Wait()
        """),
    "a receive buffer is read": (RACE, """
        request = comm.Irecv(b, left)
        comm.Send(a, right)
        total = <<b || a>>.sum()
        request.Wait()
        """),
    "an integer is read on the same line": (RACE, """
        n = np.zeros(2, int)
        request = comm.Ibcast(n); first = <<n[0] || len(n)>>; request.Wait(); second = n[1]
        """),
    "a halo is read in a function": (RACE, """
        class Field:
            u = None
            def smooth(self, edge):
                return self.u[:, edge:-1] + 2 * self.u[:, 1 + edge:]
        field = Field()
        field.u = np.zeros((3, 6))
        column = MPI.DOUBLE.Create_vector(3, 1, 6).Commit()
        request = comm.Irecv([field.u, 1, column], left)
        comm.Send(a[:3], right)
        field.smooth(<<0 || 1>>)
        request.Wait()
        """),
    "read unless the test succeeds": (RACE, """
        request = comm.Irecv(b, left)
        comm.Send(a, right)
        done = request.Test()
        value = np.max(b) if <<not done || done>> else 0
        request.Wait()
        """),
    "a receive buffer is sent as an object": (RACE, """
        request = comm.Irecv(b, left)
        comm.Send(a, right)
        comm.allreduce(<<b || np.zeros_like(b)>>)
        request.Wait()
        """),
    "two receives overlap": (RACE, """
        requests = [comm.Irecv(b[:2], left), comm.Irecv(b[<<1 || 2>>:][:2], left)]
        comm.Send(a[:2], right), comm.Send(a[:2], right), MPI.Request.Waitall(requests)
        """),
    "two pickles share a buffer": (RACE, """
        requests = [comm.irecv(room, left), comm.irecv(<<room || None>>, left)]
        comm.send(0, right), comm.send(1, right), MPI.Request.waitall(requests)
        """),
    "the blocks of a Gatherv overlap": (RACE, """
        comm.Gatherv(a[:2], [room, [2, 2, 2], [0, <<1 || 2>>, 4], MPI.DOUBLE])
        """),
    "a freed send's buffer is released": (RACE, """
        comm.Isend(large<<.copy()||[1:]>>, right).free()
        comm.Recv(room, left), comm.Barrier()
        """),
    "a freed send's pickle is released": (RACE, """
        request = comm.isend(rank, right)
        request.Free(), comm.recv(source=left)<<||, comm.Barrier()>>
        del request
        """),
    "a freed send's buffer is written": (RACE, """
        comm.Isend(a, right).Free()
        comm.Recv(b, left)<<||, comm.Barrier()>>
        a[0] = 2
        comm.Barrier()
        """),
    "the origin of a Put is written": (RACE, on_a_window("""
        win.Lock(right), win.Put(a, right)<<||, win.Flush_local(right)>>
        a[0] = 2
        win.Unlock(right)
        """)),
    "the result of a Get is read": (RACE, on_a_window("""
        win.Lock(right)
        request = win.Rget(b, right)
        <<print(b); request.Wait() || request.Wait(); b.sum()>>
        win.Unlock(right)
        """)),
    "the origin of a Put is released": (RACE, """
        win = MPI.Win.Create(room, 8, comm=comm)
        win.Fence(), win.Put(<<2 * large || large>>, right), win.Fence(), win.Free()
        """),
},
"Parameter matching": {
    "communicator": ("deadlock", """
        other = comm.Dup()
        request = <<other || comm>>.Isend(a, right)
        comm.Recv(b, left), request.Wait(), other.Free()
        """),
    "tag": ("deadlock", "comm.Sendrecv(a, right, 1, b, left, <<2 || 1>>)"),
    "datatype": ("type-mismatch", "comm.Sendrecv(a.astype(<<int || float>>), right, 0, b, left)"),
    "datatype of a matched receive": ("type-mismatch", """
        request = comm.Isend(a, right)
        MPI.Message(comm.Mprobe(left)).Recv(b.astype(<<int || float>>)), request.Wait()
        """),
    "datatype of a window": ("type-mismatch", on_a_window("""
        whole = a.astype(<<int || float>>)
        win.Fence(), win.Put(whole, right), win.Fence()
        """)),
    "count": ("size-mismatch", "comm.Bcast(a[: <<1 + rank || 2>>])"),
    "operator": (MISMATCH, "comm.Allreduce(a, b, MPI.MAX if <<rank || size>> else MPI.SUM)"),
    "root": (MISMATCH, "comm.Reduce(a, b, root=<<rank % 2 || 1>>)"),
    "group": (INVALID, "comm.Create(world.Incl([<<rank, right || 2, 0>>])).free()"),
    "edges of a graph": (INVALID, """
        comm.Create_dist_graph_adjacent([<<right || left>>], [right]).Free()
        """),
    "assertion of a fence": (INVALID, on_a_window("""
        win.Fence(MPI.MODE_NOPRECEDE * <<(rank == 0) || 1>>), win.Fence()
        """)),
},
"Message race": {
    "a wildcard takes a named receive's message": ("deadlock", """
        if rank: comm.Send(a, 0)
        else: comm.Recv(b, <<MPI.ANY_SOURCE || 1>>), comm.Recv(c, 2)
        """),
    "the result depends on the order": ("exception", """
        if rank: comm.send(rank, 0)
        else: assert <<list || sorted>>([comm.recv(), comm.recv()]) == [1, 2]
        """),
    "PROC_NULL is taken to come first": ("exception", """
        requests = [comm.Irecv(b, left), comm.Irecv(c, MPI.PROC_NULL)]
        comm.Send(a, right)
        first = MPI.Request.Waitany(requests)
        MPI.Request.Waitall(requests)
        assert first in <<[1] || [0, 1]>>
        """),
    "Rsend before its receive": ("message-race", """
        request = comm.Irecv(b, left)
        comm.<<Bcast(c) || Barrier()>>
        comm.Rsend(a, right), request.Wait()
        """),
    "Rsend after a signal that comes too early": ("message-race", """
        requests = [<<comm.Isend(a, left, 1), comm.Irecv(b, left, 0) || comm.Irecv(b, left, 0)>>]
        requests += [<<||comm.Isend(a, left, 1)>>]
        comm.Recv(c, right, 1), comm.Rsend(a, right, 0), MPI.Request.Waitall(requests)
        """),
    "the order of locks": ("exception", on_a_window("""
        mine = np.full(1, rank + 1.0)
        win.Lock(0), win.Accumulate(mine, 0, op=MPI.<<REPLACE || MAX>>), win.Unlock(0)
        comm.Barrier()
        assert rank or memory[0] == size
        """)),
    "a ticket that is drawn under a lock on another target": ("exception", on_a_window("""
        if rank == 1: win.Lock(1), win.Unlock(1)
        if rank < 2: win.Lock(0, MPI.LOCK_SHARED)
        if rank == 0: win.Lock(1)
        if rank < 2: win.Fetch_and_op(a[:1], b[:1], 0), win.Unlock(0)
        if rank == 0: win.Unlock(1)
        assert rank != <<1 || 2>> or b[0] == 0
        """)),
    "the order of tickets": ("exception", on_a_window("""
        win.Lock_all(), win.Fetch_and_op(a[:1], b[:1], 0), win.Unlock_all()
        assert <<list || sorted>>(comm.allgather(b[0])) <<!= [2, 0, 1] || == [0, 1, 2]>>
        """)),
},
"Call ordering": {
    "receives first": ("deadlock", """
        if <<False || rank == 0>>: comm.Send(a, right), comm.Recv(b, left)
        else: comm.Recv(b, left), comm.Send(a, right)
        """),
    "collectives in two orders": (MISMATCH, """
        if <<rank || size>>: comm.Barrier(), comm.Bcast(a)
        else: comm.Bcast(a), comm.Barrier()
        """),
    "a synchronous send across a matched probe": ("deadlock", """
        if rank == 0: comm.Ssend(a, 1)
        if rank == 1: (message := comm.Mprobe(0))<<||.Recv(b)>>
        comm.Barrier()
        if rank == 1 and message: message.Recv(b)
        """),
    "Free on one rank": (MISMATCH, """
        other = comm.Dup()
        if <<rank || size>>: other.free()
        """),
    "Disconnect across a message": ("deadlock", """
        other = comm.Dup()
        if rank == 1: comm.Recv(b, 0)
        if rank == 0: <<other.Disconnect(), comm.Send(a, 1) || comm.Send(a, 1), other.Free()>>
        else: other.<<Disconnect || Free>>()
        """),
    "persistent collectives made in two orders": (MISMATCH, """
        if <<rank || size>>: requests = [comm.Bcast_init(a), comm.Barrier_init()]
        else: requests = [comm.Barrier_init(), comm.Bcast_init(a)]
        for request in requests: request.Free()
        """),
    "a fence on some ranks": (MISMATCH, on_a_window("if <<rank || size>>: win.Fence()")),
    "Start before Post": ("deadlock", on_a_window("""
        origins, targets = world.Incl([left]), world.Incl([right])
        <<win.Start(targets), win.Post(origins) || win.Post(origins), win.Start(targets)>>
        win.Complete(), win.Wait()
        """)),
    "waiting while holding a lock": ("deadlock", on_a_window("""
        if rank == 0: win.Lock(2), <<comm.recv(), win.Unlock(2) || win.Unlock(2), comm.recv()>>
        if rank == 1: win.Lock(2), win.Unlock(2), comm.send(0, 0)
        """)),
    "two locks in two orders": ("deadlock", on_a_window("""
        first, second = <<(rank, 1 - rank) || (0, 1)>>
        if rank < 2: win.Lock(first), win.Lock(second), win.Unlock(second), win.Unlock(first)
        """)),
},
"Global concurrency": {
    "two Puts": (RACE, on_a_window("win.Fence(), win.Put(a[:1], 0, <<0 || rank>>), win.Fence()")),
    "a Put and a Get": (RACE, on_a_window("""
        win.Fence()
        if rank == 1: win.Put(a, 0)
        <<pass || win.Fence()>>
        if rank == 2: win.Get(b, 0)
        win.Fence()
        assert b[0] == (rank == 2)
        """)),
    "a Put and an Accumulate": (RACE, on_a_window("""
        win.Fence(), (win.<<Put || Accumulate>> if rank else win.Accumulate)(a, 0), win.Fence()
        assert rank or memory[0] <<|| == size>>
        """)),
    "a Put and a Get with no Flush": (RACE, on_a_window("""
        win.Lock(right), win.Put(a, right)<<||, win.Flush(right)>>
        win.Get(b, right), win.Unlock(right)
        """)),
    "a Put and a load": (RACE, on_a_window("""
        win.Fence(), win.Put(a[:2], right)
        value = memory[<<1 || 2>>]
        win.Fence()
        """)),
    "a Get and a store": (RACE, on_a_window("""
        win.Fence(), win.Get(b[:2], right)
        memory[<<1 || 2>>:].fill(5)
        win.Fence()
        """)),
    "a Put and a send": (RACE, on_a_window("""
        win.Fence(), win.Put(a, right)<<||, win.Fence()>>
        comm.Sendrecv(memory, right, 0, b, left), win.Fence()
        """)),
    "Puts under shared locks": (RACE, on_a_window("""
        win.Lock(0, MPI.LOCK_<<SHARED || EXCLUSIVE>>), win.Put(a, 0), win.Unlock(0)
        """)),
    "a load before Wait": (RACE, on_a_window("""
        win.Post(world.Incl([left])), win.Start(world.Incl([right]))
        win.Put(a, right), win.Complete(), comm.Barrier()
        <<memory.sum(), win.Wait() || win.Wait(), memory.sum()>>
        """)),
    "a message before the Flush": (RACE, on_a_window("""
        win.Lock_all(), win.Put(a, right), win.Flush<<_local||>>(right)
        comm.sendrecv(0, right, source=left), win.Get(b, rank), win.Unlock_all()
        """)),
    "a flag that is raised too early": (RACE, on_a_window("""
        win.Lock_all()
        if rank == 1:
            win.Put(a[:1], 0, 1)<<||, win.Flush(0)>>
            win.Accumulate(a[:1], 0, 0, MPI.REPLACE)
        if rank == 2:
            win.Fetch_and_op(a[:1], b[:1], 0, 0, MPI.NO_OP), win.Flush(0)
            if b[0]: win.Get(c[:1], 0, 1)
        win.Unlock_all()
        """)),
    "shared memory with no barrier": (RACE, """
        win = MPI.Win.Allocate_shared(8, 8, comm=comm)
        mine, theirs = np.frombuffer(win), np.frombuffer(win.Shared_query(left)[0])
        mine[0] = win.group_rank
        <<pass || win.Fence()>>
        value = theirs[0]
        assert <<True || value == left>>
        win.Free()
        """),
},
"Buffering hazard": {
    "sends first": ("needs-buffering", """
        if <<True || rank>>: comm.Send(large, right), comm.Recv(room, left)
        else: comm.Recv(room, left), comm.Send(large, right)
        """),
    "a send across a matched probe": ("needs-buffering", """
        if rank == 0: comm.Send(large, 1)
        if rank == 1: (message := comm.Mprobe(0))<<||.Recv(room)>>
        comm.Barrier()
        if rank == 1 and message: message.Recv(room)
        """),
    "detaching before receiving": ("needs-buffering", """
        MPI.Attach_buffer(bytearray(2 * large.nbytes))
        comm.Bsend(large, right)
        <<MPI.Detach_buffer(), comm.Recv(room, left) || comm.Recv(room, left), MPI.Detach_buffer()>>
        """),
    "two Bsends in the room for one": ("needs-buffering", """
        MPI.Attach_buffer(bytearray(a.nbytes + MPI.BSEND_OVERHEAD))
        for _ in range(2): comm.Bsend(a, right), comm.Recv(b, left)<<||, comm.Barrier()>>
        MPI.Detach_buffer()
        """),
    "Free across a message": ("needs-buffering", """
        other = comm.Dup()
        if rank == 1: comm.Recv(b, 0)
        if rank == 0: <<other.Free(), comm.Send(a, 1) || comm.Send(a, 1), other.Free()>>
        else: other.Free()
        """),
    "a persistent collective made across a message": ("needs-buffering", """
        if rank == 1: comm.Recv(b, 0)
        if rank == 0: <<pass || comm.Ssend(a, 1)>>
        comm.Barrier_init().Free()
        if rank == 0: <<comm.Ssend(a, 1) || pass>>
        """),
    "a send under a lock": ("needs-buffering", on_a_window("""
        if rank == 0: win.Lock(2)<<, comm.Send(a, 1)||>>, win.Unlock(2)<<||, comm.Send(a, 1)>>
        if rank == 1: win.Lock(2), win.Unlock(2), comm.Recv(b, 0)
        """)),
},
}
# fmt: on
