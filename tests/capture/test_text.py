"""A number that passes through text is an error where it is used.

Printing, logging and saving stay free.
"""

import argparse
import ast
import base64
import configparser
import contextlib
import csv
import dataclasses
import decimal
import gzip
import importlib.util
import io
import json
import logging
import os
import pprint
import re
import shutil
import string
import struct
import subprocess
import tempfile
import tomllib
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from leaking import POINT, assert_each_is_lost, assert_each_is_right, assert_refused, named, total
from mpi4py import MPI
from support import comm, left, line_of, rank, right

import mpiad


@dataclasses.dataclass
class Settings:
    rate: float


class Shown:
    def __init__(self, rate):
        self.rate = rate

    def __str__(self):
        return "rate " + repr(float(self.rate))


IN_MEMORY = named(
    {
        "str": lambda x: float(str(x[0])),
        "repr": lambda x: float(repr(float(x[0]))),
        "format": lambda x: float(format(x[0], ".3e")),
        "f-string": lambda x: float(f" {x[0]:{12}.{8}f} "),
        "self-documenting": lambda x: float(f"{x[0].item()=}".partition("=")[2]),
        "one digit": lambda x: float(f"{x[2]:g}"),
        "percent": lambda x: float(("%s %.17g" % ("a", x[0])).split()[1]),  # noqa: RUF100, UP031
        "percent by name": lambda x: float("%(a)r" % {"a": float(x[0])}),  # noqa: RUF100, UP031
        "format method": lambda x: float("{0.rate}".format(Settings(x[0]))),  # noqa: RUF100, UP030, UP032
        "template": lambda x: float(string.Template("$a").substitute(a=x[0])),
        "hex": lambda x: float.fromhex(x[0].hex()),
        "complex": lambda x: complex(str(x[0] + 1j)).real,
        "joined": lambda x: [float(word) for word in ",".join(map(str, x)).split(",")],
        "added and sliced": lambda x: float(("a=" + str(x[0]) + ";")[2:-1]),
        "characters": lambda x: float("".join(c for c in f"[{x[0]}]" if c not in "[]")),
        "fortran exponent": lambda x: float(
            f"{x[0]:e}".replace("e", "D").lower().replace("d", "e")
        ),
        "encoded": lambda x: float(str(x[0]).encode().decode()),
        "regex": lambda x: float(re.search(r"=([\d.]+)", f"a={x[0]}")[1]),
        "findall": lambda x: list(map(float, re.findall(r"[\d.]+", str(x)))),
        "dataclass": lambda x: float(repr(Settings(float(x[0])))[14:-1]),
        "own class": lambda x: float(f"{Shown(x[0])}"[5:]),
        "pprint": lambda x: ast.literal_eval(pprint.pformat(x.tolist())),
        "eval": lambda x: eval(f"2 * {x[0]}"),
        "json": lambda x: json.loads(json.dumps({"x": x.tolist()}))["x"],
        "json by hand": lambda x: json.loads(f'{{"a": {x[0]}}}')["a"],
        "toml": lambda x: tomllib.loads(f"a = {x[0]}")["a"],
        "xml": lambda x: float(ElementTree.fromstring(f"<a>{x[0]}</a>").text),
        "decimal": lambda x: float(2 * decimal.Decimal(str(x[0]))),
        "base64": lambda x: np.frombuffer(base64.b64decode(base64.b64encode(x.tobytes()).decode())),
        "bytes in hex": lambda x: struct.unpack("3d", bytes.fromhex(x.tobytes().hex())),
        "array of a list": lambda x: np.array([str(v) for v in x], float),
        "array of text": lambda x: x.astype(str)[[2, 0]].copy().astype(float),
        "element of such": lambda x: np.float64(np.char.mod("%g", x)[1]),
        "vectorized": lambda x: np.vectorize(float)([str(v) for v in x]),
        "fromiter": lambda x: np.fromiter((str(v) for v in x), float),
        "compiled": lambda x: eval(compile(f"{x[0]}", "formula", "eval")),
        "fromstring": lambda x: np.fromstring(np.array2string(x)[1:-1], sep=" "),
        "loadtxt of lines": lambda x: np.loadtxt(io.StringIO(f"{x[0]} {x[1]}")),
        "file name": lambda x: float(Path(f"nu_{x[0]}.txt").stem[3:]),
    }
)


def assigned(x):
    y = np.zeros(3)
    y[:] = " ".join(f"{v}" for v in x).split()
    return y


def assigned_to_an_element(x):
    y = 2 * x
    y[0] = str(x[1])
    return y


def appended(x):
    text = ""
    for v in x:
        text += f"{v}\n"
    return float(text.splitlines()[0])


def option(x):
    parser = configparser.ConfigParser()
    parser["model"] = {"nu": str(x[0])}
    return parser["model"].getfloat("nu")


def option_from_a_deck(x):
    parser = configparser.ConfigParser()
    parser.read_string(f"[model]\nnu = {x[0]}")
    return float(parser.get("model", "nu"))


def command_line(x):
    parser = argparse.ArgumentParser()
    parser.add_argument("--nu", type=float)
    return parser.parse_args(["--nu", str(x[0])]).nu


def executed(x):
    exec(f"rate = {x[0]}", scope := {})
    return scope["rate"]


def captured_output(x):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        print(x[0])
    return float(output.getvalue())


class Transcript(list):
    def write(self, piece):
        self.append(piece)


def own_stream(x):
    print(x[0], file=(pieces := Transcript()))
    return float(pieces[0])


def filled(x):
    (y := np.zeros(2)).fill(str(x[0]))
    return y


def table_in_memory(x):
    csv.writer(stream := io.StringIO()).writerow(x.tolist())
    stream.seek(0)
    return np.array(next(csv.reader(stream)), float)


def environment(x):
    os.environ["MODEL_RATE"] = str(x[0])
    return float(os.getenv("MODEL_RATE"))


IN_MEMORY += [
    assigned,
    assigned_to_an_element,
    appended,
    option,
    option_from_a_deck,
    command_line,
    executed,
]
IN_MEMORY += [captured_output, own_stream, filled, table_in_memory, environment]


def test_text_in_memory(monkeypatch):
    monkeypatch.setenv("MODEL_RATE", "")
    assert_each_is_lost(IN_MEMORY)


def printed(x, folder):
    with open(folder / "printed", "w") as file:
        print(*x, file=file)
    return np.loadtxt(folder / "printed")


def written_and_iterated(x, folder):
    with open(folder / "written", "w") as file:
        file.writelines(f"{v}\n" for v in x)
    with open(folder / "written") as file:
        return [float(line) for line in file]


def saved_and_read(x, folder):
    np.savetxt(folder / "saved", x)
    with open(folder / "saved") as file:
        return float(next(file)) + float(file.readline())


def by_pathlib(x, folder):
    (folder / "path").write_text(f"{x[0]}")
    return float((folder / "path").read_text())


def dumped(x, folder):
    with open(folder / "dumped", "w") as file:
        json.dump({"rate": x[0]}, file)
    with open(folder / "dumped") as file:
        return json.load(file)["rate"]


def table(x, folder):
    with open(folder / "table", "w", newline="") as file:
        csv.DictWriter(file, ["a"]).writerow({"a": str(x[0])})
    with open(folder / "table", newline="") as file:
        return [float(row[0]) for row in csv.reader(file)]


def option_in_a_file(x, folder):
    (parser := configparser.ConfigParser()).read_dict({"model": {"nu": f"{x[0]}"}})
    with open(folder / "options", "w") as file:
        parser.write(file)
    (parser := configparser.ConfigParser()).read(folder / "options")
    return parser.getfloat("model", "nu")


def logged(x, folder):
    (logger := logging.Logger("solver")).addHandler(
        handler := logging.FileHandler(folder / "logged")
    )
    logger.warning("%r", float(x[0]))
    handler.close()
    return np.loadtxt(folder / "logged")


def renamed_and_copied(x, folder):
    (folder / "first").write_text(str(x[0]))
    os.replace(folder / "first", folder / "second")
    shutil.copy(folder / "second", folder / "third")
    return np.loadtxt(folder / "third")


def compressed(x, folder):
    with gzip.open(folder / "x.gz", "wt") as file:
        file.write(str(x[0]))
    with gzip.open(folder / "x.gz", "rt") as file:
        return float(file.read())


def without_a_name(x, folder):
    with tempfile.TemporaryFile("w+") as file:
        print(x[0], file=file)
        file.seek(0)
        return float(file.read())


def with_a_temporary_name(x, folder):
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(f"{x[0]}")
        file.flush()
        return np.loadtxt(file.name)


def cached_on_disk(x, folder):
    return np.load(folder / f"cache_{x[0]}.npy")


def argument_of_a_program(x, folder):
    return float(subprocess.run(["echo", str(x[0])], capture_output=True, text=True).stdout)


def deck_of_a_program(x, folder):
    (folder / "deck").write_text(f"{x[0]}")
    subprocess.run(["cp", "deck", "result"], cwd=folder)
    return np.loadtxt(folder / "result")


IN_FILES = [
    printed,
    written_and_iterated,
    saved_and_read,
    by_pathlib,
    dumped,
    table,
    option_in_a_file,
    logged,
]
IN_FILES += [renamed_and_copied, compressed, without_a_name, with_a_temporary_name, cached_on_disk]
IN_FILES += [argument_of_a_program, deck_of_a_program]


def test_text_in_files(tmp_path):
    np.save(tmp_path / "cache_1.5.npy", 3.0)
    os.utime(tmp_path / "cache_1.5.npy", (0, 0))
    assert_each_is_lost(IN_FILES, tmp_path)


def test_a_module_with_numbers_written_into_it(tmp_path):
    def fn(x):
        (tmp_path / "generated.py").write_text(f"rate = {x[0]}")
        spec = importlib.util.spec_from_file_location("generated", tmp_path / "generated.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.rate

    assert_refused(fn, text="module's source")


def reports(x, folder):
    """Every number that it parses is also one that it shows."""
    print(x, f"{x[0]:g} {x[1] = }", "%s" % x[2])  # noqa: RUF100, UP031
    (logger := logging.Logger("solver")).addHandler(
        handler := logging.FileHandler(folder / "case.log")
    )
    logger.warning("%s %s", x[0], f"{x[1]}")
    handler.close()
    with open(folder / "case.csv", "a") as file:
        print(*x, file=file)
        csv.writer(file).writerow(x)
    (output := folder / f"run_{x[0]}").mkdir(exist_ok=True)
    np.savetxt(output / f"u_{x[1]}.txt", x, header=f"{x[2]}")
    (output / "draft").write_text(json.dumps({"x": x.tolist()}))
    os.replace(output / "draft", output / "summary.json")
    np.save(folder / "case", x)
    return x**2


def parses_numbers(x, folder):
    return (
        x
        * float("1.5")
        * np.array("0.75 2.0 1.5".split(), float)  # noqa: SIM905
        * json.loads("[0.75]")[0]
        * eval("2.0")
    )  # noqa: RUF100, SIM905


def parses_settings(x, folder):
    with open(folder / "case.json") as file, open(folder / "case.toml", "rb") as binary:
        rate = (
            json.load(file)["rate"]
            * tomllib.load(binary)["rate"]
            * json.loads((folder / "case.json").read_bytes())["rate"]
        )
    (parser := configparser.ConfigParser()).read(folder / "case.ini")
    with open(folder / "case.toml") as file:
        rate *= sum(float(line.split("=")[1]) for line in file)
    return (
        x
        * rate
        * parser.getfloat("model", "rate")
        * np.loadtxt(folder / f"measured_{x[0]:.2f}.txt")
    )


def keeps_a_result_beside_its_settings(x, folder):
    (parser := configparser.ConfigParser()).read_string("[model]\nrate = 0.25")
    parser["model"]["best"] = str(x[0])
    return x * parser.getfloat("model", "rate") * float(parser["model"]["rate"])


def reads_back_a_passive_file(x, folder):
    np.savetxt(path := folder / f"grid_{x[0]}.txt", [1.5, 0.75, 2])
    return x * np.loadtxt(path)


def shows_its_own_log(x, folder):
    last = (folder / "case.csv").read_text().splitlines()[-1]
    print(max(map(float, last.split(","))))
    return x * len(last.split(","))


def test_output_and_unrelated_input_are_free(tmp_path, capsys):
    settings = {
        "case.json": '{"rate": 1.5}',
        "case.toml": "rate = 0.75",
        "case.ini": "[model]\nrate = 2.0",
    }
    for name, text in (settings | {"measured_1.50.txt": "1.5"}).items():
        (tmp_path / name).write_text(text)
    programs = [
        parses_settings,
        reports,
        parses_numbers,
        parses_settings,
        keeps_a_result_beside_its_settings,
    ]
    assert_each_is_right([*programs, reads_back_a_passive_file, shows_its_own_log], tmp_path)
    assert "[1.5  0.75 2.  ] 1.5 x[1] = np.float64(0.75) 2.0" in capsys.readouterr().out


@pytest.mark.ranks(3)
def test_text_between_ranks(tmp_path):
    folder = comm.bcast(tmp_path)

    def harmless(x):
        if rank == 0:
            np.savetxt(folder / "grid", comm.gather(1.0 + rank))
        else:
            comm.gather(1.0 + rank)
        lines = comm.gather(f"rank {rank}: {x[0]}")
        with open(folder / f"log{rank}", "w") as file:
            print(lines, x, file=file)
        comm.Allgather(np.frombuffer(f"{x[0]:9.3e}".encode(), np.uint8), np.empty(27, np.uint8))
        settings = json.loads(comm.bcast('{"rate": 1.5}'))
        return comm.allreduce(x[0] * settings["rate"] * np.loadtxt(folder / "grid")[rank])

    def in_a_message(x):
        theirs = comm.sendrecv({"rate": str(x[0]) if rank == 1 else "7.0"}, right, source=left)
        return comm.allreduce(x[0] * float(theirs["rate"]))  # <-

    def in_a_buffer(x):
        comm.Bcast(text := bytearray(f"{x[0]:9.3e}".encode() if rank == 1 else 9), root=1)
        return comm.allreduce(x[0] * float(text.decode()) if rank == 2 else 0.0)  # <-

    def relayed_in_a_file(x):
        text = comm.bcast(str(x[0]))
        if rank == 1:
            (folder / "rate").write_text(text + "\n")
        comm.Barrier()
        return comm.allreduce(x[0] * np.loadtxt(folder / "rate") if rank == 2 else 0.0)  # <-

    np.testing.assert_allclose(mpiad.grad(harmless)(POINT + rank), [1.5 * (1 + rank), 0, 0])
    for fn in (in_a_message, in_a_buffer, relayed_in_a_file):
        with pytest.raises(mpiad.LostDerivative, match=f"rank 2, {line_of(fn)}"):
            mpiad.grad(fn)(POINT + rank)


def test_a_replay_notices_that_a_name_has_changed(capsys):
    measured = {"1.5": 2.0, "2.5": 3.0}
    gradient = mpiad.grad(lambda x: x * measured[f"{x:.1f}"], jit=True, comm=MPI.COMM_SELF)
    assert [gradient(1.5), gradient(2.5)] == [2, 3]


def test_output_that_grows_takes_linear_memory():
    def fn(x):
        blob, text = b"", ""
        tracemalloc.start()
        for number in x:
            blob += struct.pack("d3992x", number)
            text += f"{number:4000}"
        grown, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return total(x), grown

    _, grown = mpiad.grad(fn, has_aux=True)(np.linspace(1, 2, 90))
    assert grown < 8e6, "all the earlier versions take 32 MB"
