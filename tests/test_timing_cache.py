"""Processes that share the file of --timing-cache.

No TensorRT times kernels without a GPU, so a stand-in answers as TensorRT 8.6.0 does: it logs an error for each cache
that it reads or merges, though both work. test_gpu_builds.py has the real thing.
"""

import json
import random
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from bisect_trt.backends.child.refusal import Failed
from bisect_trt.backends.child.timing_cache import SharedTimingCache
from bisect_trt.backends.child.trt_log import make_logger
from bisect_trt.backends.child.trt_setup import EngineBuilder
from bisect_trt.backends.tensorrt import TensorRT
from bisect_trt.config.build import BuildConfig


def content(*layers, gpu="H100"):
    return b"ptrt" + json.dumps([gpu, sorted(layers)]).encode()


class Cache:
    def __init__(self, gpu, layers, logger):
        self.gpu, self.layers, self.logger = gpu, set(layers), logger

    def serialize(self):
        return content(*self.layers, gpu=self.gpu)

    def combine(self, other, ignore_mismatch):
        self.layers |= other.layers
        self.logger.log(1, "Myelin error from unknown graph")
        return False


class Process:
    """A worker, its builder and that builder's configs."""

    def __init__(self, path, writable=True, answers_empty=False):
        self.logger = make_logger(SimpleNamespace(ILogger=type("ILogger", (), {"ERROR": 1, "WARNING": 2})))
        self.answers_empty = answers_empty
        self.timings = SharedTimingCache(str(path), writable, self, self.logger)

    def create_builder_config(self):
        return self

    def create_timing_cache(self, data):
        if data:
            self.logger.log(1, "The timing cache will not be used!")
        if data and not data.startswith(b"ptrt["):
            return self.create_timing_cache(b"") if self.answers_empty else None
        return Cache(*(json.loads(data[4:]) if data else ("H100", [])), self.logger)

    def set_timing_cache(self, cache, ignore_mismatch):
        return cache.gpu == "H100"

    def start(self):
        """Returns the layers that need no timing."""
        timings = self.timings.read()
        with self.logger.set_aside():
            self.cache = self.create_timing_cache(timings)
        assert self.set_timing_cache(self.cache, False)
        return set(self.cache.layers)

    def finish(self, *layers):
        self.cache.layers |= set(layers)
        self.timings.update(SimpleNamespace(get_timing_cache=lambda: self.cache))
        assert self.logger.errors == []

    def build(self, *layers):
        known = self.start()
        self.finish(*layers)
        return known


@pytest.fixture
def path(tmp_path):
    return tmp_path / "timing.cache"


@pytest.mark.parametrize("seed", range(20))
def test_builds_that_overlap_keep_all_their_timings(path, seed):
    choose, processes = random.Random(seed).choice, [Process(path) for _ in range(3)]
    building, timed = set(), set()
    for step in range(30):
        process = choose(processes)
        if process in building:
            timed.add(f"layer {step}")
            process.finish(f"layer {step}")
            assert path.read_bytes() == content(*timed)
        else:
            assert process.start() == timed
        building ^= {process}
    assert not any(process.logger.warnings for process in processes)


@pytest.mark.parametrize("answers_empty", [False, True])
@pytest.mark.parametrize("declined", [content("conv", gpu="T4"), b"ptrt and an engine"])
def test_a_file_that_tensorrt_declines_is_kept_and_the_builds_go_on(path, declined, answers_empty):
    path.write_bytes(declined)
    process = Process(path, answers_empty=answers_empty)
    assert [process.build("gemm"), process.build("pool")] == [set(), {"gemm"}]
    assert path.read_bytes() == declined
    assert process.logger.warnings[0].startswith("The timing cache 'timing.cache' was not used. TensorRT: ")


def test_a_build_that_times_nothing_and_ends_first_does_not_keep_the_others_timings_out(path):
    scan, untouched = Process(path), Process(path)
    untouched.start()
    scan.build()
    untouched.finish("conv")
    assert Process(path).start() == {"conv"}


def test_what_tensorrt_logs_of_the_cache_is_no_part_of_a_failed_build(path, capsys):
    process, trt = Process(path), MagicMock()
    trt.Builder().create_builder_config().create_timing_cache = process.create_timing_cache
    config = TensorRT("8.6.0").worker_config(BuildConfig(), {})
    settings = EngineBuilder(trt, process.logger).configure(MagicMock(), config, content("conv"))
    assert settings.set_timing_cache.call_args.args[0].layers == {"conv"}
    process.logger.log(1, "No implementation")
    assert (process.logger.errors, capsys.readouterr().err) == (["No implementation"], "[E] No implementation\n")


@pytest.mark.parametrize(("saved", "known"), [(content("conv"), {"conv"}), (b"notes", set())])
def test_a_pasted_lines_file_is_only_read(path, saved, known):
    path.write_bytes(saved)
    process = Process(path, writable=False)
    assert [process.build("gemm"), process.build()] == [known, known | {"gemm"}]
    assert (path.read_bytes(), list(path.parent.glob("timing.cache.*"))) == (saved, [])


def test_another_kind_of_file_is_refused_before_the_build(path):
    path.write_bytes(b"notes")
    with pytest.raises(Failed, match="no timing cache"):
        Process(path).start()
    assert path.read_bytes() == b"notes"
