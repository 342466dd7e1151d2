"""A job of several hosts, on loopback: late hosts, dead hosts, signals, and where the coordinator listens."""

import signal
import socket
import subprocess
from pathlib import Path

import jax
import pytest

from tests import support
from tests.test_parallel import start_hosts

QUICK_HEARTBEAT = """
from cdfsl_jax import hosts
hosts._SILENT_SECONDS = 6
"""
WHILE_DECODING = """
import os, signal, time
from cdfsl_jax import UserError
from cdfsl_jax.data import splits
load = splits.load
def delayed(*arguments):
    {}
    return load(*arguments)
splits.load = delayed
"""
# The devices' collectives give up after a while. This stands in for that, without the wait.
NO_COLLECTIVE_BEFORE = """
import os
from jax.experimental import multihost_utils
sync = multihost_utils.sync_global_devices
def impatient(name):
    assert name == "joined" or os.path.exists({!r}), "a collective timed out"
    sync(name)
multihost_utils.sync_global_devices = impatient
"""


@pytest.fixture
def job(data, tmp_path):
    """Runs two hosts, each after its own prelude, until both have ended by themselves."""

    def run(*preludes, **environment):
        arguments = support.train_arguments("backbone", support.tiny("backbone", data, budget=0), tmp_path / "run")
        processes = start_hosts(arguments, preludes, **environment)
        try:
            outputs = [process.communicate(timeout=90) for process in processes]
        except subprocess.TimeoutExpired:
            pytest.fail("A host hangs.")
        finally:
            for process in processes:
                process.kill()
        return [support.Finished(p.returncode, *output) for p, output in zip(processes, outputs, strict=True)]

    return run


def test_a_late_host_is_waited_for_and_no_host_caches_compilations_alone(job, tmp_path):
    marker = str(tmp_path / "decoded")
    late = WHILE_DECODING.format(f"time.sleep(4); open({marker!r}, 'w').close()")
    environment = {"CDFSL_CACHE": str(tmp_path / "cache"), "JAX_COMPILATION_CACHE_DIR": None}
    first, second = job(NO_COLLECTIVE_BEFORE.format(marker), late, **environment)
    assert (first.code, second.code) == (0, 0), first.err + second.err
    assert "Devices: 4 x CPU" in first.err and "on 2 hosts" in first.err
    assert (tmp_path / "cache/images").exists() and not (tmp_path / "cache/compiled").exists()


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_on_one_host_ends_the_other_with_its_message(job, failing):
    preludes = ["", ""]
    preludes[failing] = WHILE_DECODING.format("raise UserError('The disk is full.')")
    finished = job(*preludes)
    finished[failing].refused("Error: The disk is full.")
    finished[1 - failing].refused(f"Host {failing} ended the job: The disk is full.")


@pytest.mark.parametrize("dying", [0, 1])
def test_sigterm_before_training_ends_its_host_and_then_the_other(job, tmp_path, dying):
    preludes = [QUICK_HEARTBEAT, QUICK_HEARTBEAT]
    preludes[dying] += WHILE_DECODING.format("os.kill(os.getpid(), signal.SIGTERM); time.sleep(1)")
    finished = job(*preludes)
    assert finished[dying].code == -signal.SIGTERM, finished[dying].err
    survivor = finished[1 - dying]
    assert survivor.code != 0 and "died" in survivor.err and "Traceback" not in survivor.err, survivor.err
    assert not Path(tmp_path, "run/results.json").exists()


class Joining(Exception):
    pass


@pytest.fixture
def join(command, monkeypatch):
    """The command line as far as JAX, which is not called, with a made-up resolver."""
    addresses = {"debian": "127.0.1.1", "node1": "10.0.0.5", "localhost": "127.0.0.1", "nowhere": None}

    def resolve(name, *_):
        if (address := addresses.get(name, name)) is None:
            raise socket.gaierror
        return [(0, 0, 0, "", (address, 0))]

    def initialize(*_, coordinator_bind_address, **__):
        raise Joining(coordinator_bind_address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    return lambda address, host=0: command("train", "ssl", f"--coordinator={address}", "--hosts=2", f"--host-id={host}")


@pytest.mark.parametrize("name", ["127.0.0.1", "[::1]", "localhost", "10.0.0.5", "node1", "debian"])
def test_the_coordinator_listens_on_its_address_alone_unless_others_could_not_reach_that(join, name):
    with pytest.raises(Joining) as joining:
        join(f"{name}:9000")
    assert joining.value.args == (None if name == "debian" else f"{name}:9000",)


def test_a_bad_address_or_host_number_is_refused(join):
    join("nowhere:9000").refused("cannot resolve nowhere")
    join("node1").refused("ADDRESS:PORT")
    join("node1:9000", host=2).refused("--host-id")
