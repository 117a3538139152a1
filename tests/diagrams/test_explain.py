"""`mpiad explain`, the diagrams of reports, and the tutorial."""

import json
import os
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import simulating
from launching import ENVIRONMENT, ROOT
from support import comm

import mpiad
from mpiad import cli
from mpiad.cli import streams
from mpiad.diagrams import drawing
from mpiad.mpi_model import polling

TUTORIAL = (ROOT / "docs/reversing-communication.md").read_text()

# As the `mpiad` command, many times in one process.
COMMANDS = """
import json, sys
commands, sys.argv = json.loads(sys.argv[1]), ["mpiad"]
from mpiad import cli
print("RESULT", [cli.main(words) for words in commands], "jax" in sys.modules)
"""


@pytest.fixture
def explain(tmp_path, monkeypatch):
    """From a program's body to the exit status and the diagram."""
    drawn, draw = [], drawing.draw
    monkeypatch.setattr(streams, "reserve_output", lambda: os.dup(1))
    monkeypatch.setattr(drawing, "draw", lambda *args: drawn.append(draw(*args)) or drawn[-1])

    def run(ranks, body, *options):
        status = cli.main(
            ["explain", str(simulating.write(tmp_path, body)), "-n", str(ranks), *map(str, options)]
        )
        return status, drawn.pop() if drawn else None

    return run


def lifeline(panel, rank):
    marks = sorted((mark for mark in panel.marks if mark.rank == rank), key=lambda mark: mark.top)
    return [" ".join([mark.name, *filter(None, mark.sends), *mark.receives]) for mark in marks]


def arrows(panel, kind="message"):
    return sorted(
        tuple(rank for rank, _ in link.points) for link in panel.links if link.kind == kind
    )


def test_the_tutorials_pictures_are_current_and_need_no_jax(tmp_path):
    lines = re.findall(r"(?m)^mpiad (explain examples/.*)", TUTORIAL)
    commands = [
        [word.replace("docs/pictures", str(tmp_path)) for word in shlex.split(line)]
        for line in lines
    ]
    job = [sys.executable, "-c", COMMANDS, json.dumps(commands)]
    result = subprocess.run(
        job, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True, timeout=150
    )
    assert f"RESULT {[int('by-hand' in line) for line in lines]} False" in result.stderr, (
        result.stderr
    )
    drawn, kept = (
        {p.name: p.read_bytes() for p in folder.glob("*.svg")}
        for folder in (tmp_path, ROOT / "docs/pictures")
    )
    assert drawn == kept, "run `make docs`"
    assert set(re.findall(r"\(pictures/(.*)\)", TUTORIAL)) == set(kept)


def test_the_tutorial_quotes_its_examples():
    examples = "".join(path.read_text() for path in ROOT.glob("examples/reversing/*.py"))
    for excerpt in re.findall(r"(?s)```py\n(.*?)```", TUTORIAL):
        assert all(part in examples for part in excerpt.split("...\n")), excerpt


def test_a_wildcard_becomes_what_it_matched(explain, capfd):
    body = """
        if rank:
            request = comm.Irecv(b)
            request.Wait()
        else:
            comm.Send(a, 1, 7)
        """
    status, diagram = explain(2, body)
    forward, adjoint = diagram.panels
    assert status == 0 and arrows(forward) == [(0, 1)] and arrows(adjoint) == [(1, 0)]
    assert lifeline(adjoint, 1) == ["Isend -> 0 tag 7", "Wait"] and lifeline(adjoint, 0) == [
        "Recv <- 1 tag 7"
    ]
    output = " ".join(capfd.readouterr().out.split())
    assert "Irecv <- ANY_SOURCE=0 ANY_TAG=7" in output and "ANY_TAG becomes tag 7" in output


def test_only_inexact_messages_are_reversed(explain):
    body = """
        for thing in (1, "f8", np.arange(2), 1.5, 2j, {"u": np.float32(1)}, [a]):
            comm.sendrecv(thing, right)
            comm.bcast(thing)
        comm.Allreduce(np.arange(2), np.arange(2))
        comm.Barrier()
        comm.Dup()
        comm.allreduce(1.0, lambda x, y: x)
        """
    _, diagram = explain(2, body)
    forward, adjoint = diagram.panels
    assert [fold.times for fold in forward.folds] == [3, 4] and [
        fold.times for fold in adjoint.folds
    ] == [4]
    assert lifeline(adjoint, 0) == ["Reduce SUM root 0", "Sendrecv -> 1 tag 0 <- 1 tag 0"]
    assert [reason.adjoint for reason in diagram.reasons] == ["Sendrecv", "Reduce", *["none"] * 4]


def test_the_mirror_image_is_the_real_adjoint(explain):
    body = """
        u = np.ones(4)
        for _ in range(3):
            early = comm.Irecv(b, left)
            late = comm.Irecv(c, left)
            comm.Send(u, right, 5)
            sending = comm.Isend(2 * u, right, 5)
            late.Wait()
            early.Wait()
            sending.Wait()
            u[:] = b + c
        comm.Sendrecv(u, left, 1, b, right)
        request = comm.Iallreduce(b, c, MPI.MAX)
        comm.Bcast(u, 1)
        request.Wait()
        J = comm.reduce(np.sum(c + u))
        """
    (_, mirrored), (status, real) = explain(2, body), explain(2, body, "--of", "J", "--wrt", "u")
    assert status == 0 and real.reasons == mirrored.reasons
    for rank in range(2):
        assert [lifeline(panel, rank) for panel in real.panels] == [
            lifeline(panel, rank) for panel in mirrored.panels
        ]
    assert [reason.site.line for reason in real.reasons if "held back" in reason.text] == [16, 22]


def test_a_message_without_a_derivative_has_no_adjoint(explain):
    body = """
        u = np.ones(4)
        comm.Sendrecv(a, right, 1, b, left)
        comm.Sendrecv(u, right, 2, c, left)
        J = np.sum(comm.allgather(comm.alltoall([b, c])[0]))
        """
    _, diagram = explain(2, body, "--of", "J", "--wrt", "u")
    assert [reason.adjoint for reason in diagram.reasons] == [
        "none",
        "Sendrecv",
        "Recv on rank 0; Sendrecv on rank 1",
        "Reduce",
    ]
    assert [
        line for line in lifeline(diagram.panels[1], 0) if "tag 1 " in line or "tag 2 " in line
    ] == ["Sendrecv -> 1 tag 2 <- 1 tag 2"]


def twins(diagram):
    """For each message that is drawn with an adjoint, its label and those that the page marks."""
    forward, adjoint = ([k for k in p.links if k.kind == "message"] for p in diagram.panels)
    return sorted(
        (link.label, [other.label for other in adjoint if other.twin == link.twin])
        for link in forward
        if link.twin is not None
    )


BOTH_WAYS = pytest.mark.parametrize(
    "options", [(), ("--of", "J", "--wrt", "u")], ids=["mirrored", "real"]
)


@BOTH_WAYS
@pytest.mark.parametrize(
    ("tags", "drawn"), [("10, 11", [10, 11]), ("range(100, 105)", [100])], ids=["twice", "folded"]
)
def test_a_message_is_paired_with_its_own_adjoint(explain, options, tags, drawn):
    body = f"""
        u = np.ones(4)
        for tag in {tags}:
            comm.Recv(b, 0, tag) if rank else comm.Send(u * tag, 1, tag)
            c += b
        J = comm.allreduce(c.sum())
        """
    _, diagram = explain(2, body, *options)
    assert twins(diagram) == [(f"tag {tag}", [f"tag {tag}"]) for tag in drawn]


@BOTH_WAYS
def test_a_fold_shows_the_adjoint_of_the_iteration_that_it_draws(explain, options):
    body = """
        u = np.ones(4)
        for step in range(5):
            for inner in range(3):
                comm.Recv(b, 0) if rank else comm.Send(u, 1, 10 * step + inner)
                c += b
            if step < 4:
                comm.Send(c, 0, 100 + step) if rank else comm.Recv(u, 1)
        J = comm.allreduce(c.sum())
        """
    _, diagram = explain(2, body, *options)
    assert twins(diagram) == [(f"tag {tag}", [f"tag {tag}"]) for tag in (0, 100, 40)]


def test_only_the_message_that_carries_a_derivative_is_marked(explain):
    body = """
        u = np.ones(4)
        for sent in (a, u):
            for thing in (sent, a):
                comm.Recv(b, 0) if rank else comm.Send(thing, 1)
                c += b
        J = comm.allreduce(c.sum())
        """
    forward = explain(2, body, "--of", "J", "--wrt", "u")[1].panels[0]
    sends = sorted((mark.top, mark.state) for mark in forward.marks if mark.name == "Send")
    assert [state for _, state in sends] == ["passive", "passive", "active", "passive"]


@pytest.mark.tiers
@pytest.mark.parametrize("is_compiled", [False, True], ids=["NumPy", "XLA"])
def test_an_adjoint_names_the_call_of_the_program_that_it_reverses(
    is_compiled, tmp_path, monkeypatch
):
    body = """
        import mpiad
        def f(x):
            y = [np.zeros(n) for n in range(9)]  # The length tells which message is which.
            requests = [comm.Send_init(x[:n], right) for n in (1, 2)]
            requests += [comm.Recv_init(y[n], left) for n in (1, 2)]
            MPI.Prequest.Startall(requests)
            MPI.Request.Waitall(requests)
            comm.Sendrecv(np.ones(8), right, 0, y[8], left)
            comm.Isendrecv(x[:3], right, 0, y[3], left).Wait()
            sending = comm.Isend(x[:4], right)
            comm.Mprobe(left).Recv(y[4])
            sending.Wait()
            comm.Sendrecv(x[:5], right, 0, y[5], left)
            total = comm.Iallreduce(x[:6], y[6])
            comm.Allreduce(x[:7], y[7])
            total.Wait()
            return sum(map(np.sum, y))
        assert list(mpiad.grad(f, objective="sum")(np.ones(7))) == [9, 8, 7, 6, 5, 4, 2]
        """
    monkeypatch.setattr("mpiad.execute.choosing.repays", lambda *_: is_compiled)
    report = simulating.verify(tmp_path, 2, body, worlds=(worlds := []))
    assert not report.findings, str(report)
    operations = worlds[0].ranks[0].operations
    pairs = [(op, operations[op.reverses]) for op in operations.values() if op.sweep == "adjoint"]
    assert not any(origin.is_interpreted for _, origin in pairs)

    def length(op):
        return (op if op.kind == "send" else op.partner).amount.size // 8

    assert [origin.call for op, origin in pairs if op.share] == ["Allreduce", "Iallreduce"]
    assert sorted((o.kind, length(o), op.kind, length(op)) for op, o in pairs if not op.share) == [
        *(("receive", n, "send", n) for n in range(1, 6)),
        *(("send", n, "receive", n) for n in range(1, 6)),
    ]


def test_nested_loops_of_a_pipeline_are_folded(explain):
    body = """
        for step in range(5):
            for inner in range(4):
                if rank:
                    comm.Recv(b, rank - 1)
                if rank < size - 1:
                    comm.Send(a, rank + 1, step)
            comm.Allreduce(a, c)
        """
    _, diagram = explain(16, body)
    chain = [(rank, rank + 1) for rank in range(15)]
    for panel, expected in zip(diagram.panels, (chain, [pair[::-1] for pair in chain])):
        assert [(fold.times, fold.depth) for fold in panel.folds] == [(4, 1), (5, 0)]
        assert arrows(panel) == expected and arrows(panel, "collective") == [tuple(range(16))]
        assert all(
            link.points[0][1] < link.points[1][1] for link in panel.links if link.kind == "message"
        )
    assert "more ranks do not fit" in str(diagram)


def test_what_cannot_be_folded_is_cut_off(explain):
    body = "MPI.Request.Waitall([comm.Ibarrier() for _ in range(450)])"
    assert "Only the first 400 rows" in str(explain(2, body)[1])


@pytest.mark.parametrize(
    ("first", "second", "kind"), [("Recv", "Send", "deadlock"), ("Send", "Recv", "needs-buffering")]
)
def test_a_cycle_is_drawn(explain, first, second, kind):
    peers = {"Recv": "left", "Send": "right"}
    status, diagram = explain(
        3, f"comm.{first}(b, {peers[first]})\ncomm.{second}(b, {peers[second]})"
    )
    forward = diagram.panels[0]
    assert status == 1 and forward.notes[0].startswith(kind)
    assert arrows(forward, "cycle") == [
        (rank, (rank + (1 if first == "Send" else -1)) % 3) for rank in range(3)
    ]
    assert [mark.state for mark in forward.marks].count("stuck") == 3 * (kind == "deadlock")


def test_a_rank_may_leave_a_collective_early(explain):
    body = """
        if rank:
            comm.Recv(b, 0)
        comm.Bcast(a)
        if not rank:
            comm.Send(a, 1)
        """
    for panel in explain(2, body)[1].panels:
        ((start, end),) = [link.points for link in panel.links if link.kind == "message"]
        assert start[1] < end[1]


def test_a_loop_that_polls_in_vain_is_stuck(explain, monkeypatch):
    monkeypatch.setattr(polling, "_POLLS", 20)
    monkeypatch.setattr(polling, "_ENOUGH_POLLS", 1)
    status, diagram = explain(1, "request = comm.Irecv(b)\nwhile not request.Test(): time.sleep(1)")
    assert status == 1 and [(mark.name, mark.state) for mark in diagram.panels[0].marks][1:] == [
        ("Test", "stuck")
    ]


def test_the_run_with_the_finding_is_drawn(explain):
    body = """
        if rank:
            comm.Send(a, 0)
        else:
            comm.Recv(b)
            comm.Recv(b, 2)
        """
    status, diagram = explain(3, body)
    assert status == 1 and lifeline(diagram.panels[0], 0) == [
        "Recv <- ANY_SOURCE=2 ANY_TAG=0",
        "Recv <- 2 ANY_TAG",
    ]


def test_the_users_text_stays_text(explain, tmp_path, capfd):
    name, tags, texts = "<b>&\x1b.py", [], []
    (tmp_path / name).write_text("comm.Bcast(a)  # </div><script>$table & more</script>\n")
    body = (
        f"path = {str(tmp_path / name)!r}\nwith open(path) as file: exec(compile(file.read(), path,"
        " 'exec'))"
    )
    _, diagram = explain(2, body, "-o", tmp_path / "page.html")
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append(tag),
        texts.append,
    )
    parser.feed(page := (tmp_path / "page.html").read_text())
    assert tags.count("script") == 1 and "b" not in tags and not re.search("src=|href=", page)
    assert any("</div><script>$table & more</script>" in text for text in texts)
    diagram.save(tmp_path / "picture.svg")
    assert "<b>&\\x1b.py:1" in "".join(
        ElementTree.parse(tmp_path / "picture.svg").getroot().itertext()
    )
    assert "\x1b" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"), [("a.png", ".svg or .html"), ("no/a.svg", "does not exist")]
)
def test_a_wrong_file_is_refused_before_the_run(explain, tmp_path, capfd, name, message):
    assert explain(2, "print('it ran')", "-o", tmp_path / name) == (2, None)
    output = "".join(capfd.readouterr())
    assert message in output and "it ran" not in output


def test_a_report_displays_with_its_diagram():
    report = mpiad.verify(lambda x: comm.sendrecv(x, 0, sendtag=3), np.ones(2))
    assert lifeline(report.diagram.panels[1], 0) == ["Sendrecv -> 0 tag 3 <- 0 tag 3"]
    shown = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    assert [child.tag for child in shown] == ["pre", "div", "table"] and "ANY_TAG=3" in "".join(
        shown.itertext()
    )
