"""What a command does to its process: the allocator and the devices."""

import ctypes
import platform
from importlib import metadata
from types import SimpleNamespace

import jax
import pytest

from cdfsl_jax import runtime
from tests import support

ARENA_MAX = -8


@pytest.mark.parametrize(
    ("platforms", "plugins", "cores", "changed", "one_arena"),
    [
        (None, [], 2, True, True),
        (None, [], 64, True, False),
        (None, ["xla_cuda13"], 2, False, False),
        ("tpu", [], 2, False, False),
        ("cpu", ["xla_cuda13"], 2, True, True),
    ],
)
def test_one_arena_is_for_a_cpu_run_on_few_cores(monkeypatch, platforms, plugins, cores, changed, one_arena):
    options = {}
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=options.__setitem__))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(metadata, "entry_points", lambda group: plugins)
    monkeypatch.setattr(runtime, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": platforms})))
    monkeypatch.setattr(runtime, "cores", lambda: cores)
    runtime.keep_freed_memory()
    assert (bool(options), ARENA_MAX in options) == (changed, one_arena)


@pytest.mark.parametrize(("verb", "out"), [("report", "page.html"), ("export", "run.safetensors")])
def test_report_and_export_start_no_accelerator(trained, tmp_path, verb, out):
    """Starting this platform would be an error."""
    finished = support.finish(support.start([verb, trained.workdir, "--out", tmp_path / out], JAX_PLATFORMS="absent"))
    assert finished.code == 0, finished.err
    assert (tmp_path / out).exists()


def test_a_message_starts_no_backend():
    prelude = "from cdfsl_jax import console; console.say('Hello'); console.progress_bar('work', 1, 'step')"
    finished = support.finish(support.start(["--version"], prelude, JAX_PLATFORMS="absent"))
    assert (finished.code, finished.err.strip()) == (0, "Hello")


def test_train_names_its_devices(command, data, tmp_path, monkeypatch):
    arguments = support.train_arguments("ssl", support.tiny("ssl", data, budget=0), tmp_path / "run")
    assert "Devices: 1 x CPU (" in command(*arguments).err
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(platform="gpu", device_kind="NVIDIA H100")] * 8)
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    assert runtime.describe_devices() == "Devices: 8 x NVIDIA H100."
