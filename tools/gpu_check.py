"""Builds for this machine's GPU, then tests, sanitizes and benchmarks the CUDA kernels.

Needs no network. Every stage runs whatever became of the others, unless the build failed. Logs go
to build/gpu-check, and with a JSON report to $OUT if that is set.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "gpu-check"
PYTHON = sys.executable
# Seconds from the start by which each phase must end, so that a slow one leaves time for the rest.
DEADLINES = {"build": 140, "checks": 280, "eager": 375, "graph": 460}
BENCHMARKS = [f"benchmarks/test_{name}.py" for name in ("attribute_logits", "triplets", "heads")]
TARGETED = "(backward and not default_head) or authors_training_step"
FIND_ARCHITECTURE = "import torch; print('%d.%d' % torch.cuda.get_device_capability())"


@dataclass
class Result:
    stage: str
    status: str  # passed, FAILED, TIMED OUT or NOT RUN
    seconds: float = 0
    detail: str = ""

    @property
    def log(self) -> Path:
        return WORK / f"{self.stage.replace(' ', '-')}.log"


class Check:
    def __init__(self, rehearsal: bool) -> None:
        self.rehearsal, self.device = rehearsal, "cpu" if rehearsal else "cuda"
        self.start = time.monotonic()
        paths = filter(None, [str(WORK / "site"), os.environ.get("PYTHONPATH")])
        self.env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}

    def run(self, stage: str, phase: str, command: Sequence[Any], **env: str) -> Result:
        result, start = Result(stage, "FAILED"), time.monotonic()
        limit = None if self.rehearsal else self.start + DEADLINES[phase] - start
        with result.log.open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.env | env,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                result.status = "passed" if process.wait(limit) == 0 else "FAILED"
            except subprocess.TimeoutExpired:
                result.status = "TIMED OUT"
            finally:
                stop(process)
        result.seconds = round(time.monotonic() - start, 1)
        result.detail = (result.log.read_text(errors="replace").strip().splitlines() or [""])[-1]
        print(f"{stage}: {result.status}", flush=True)
        return result

    def pytest(
        self, stage: str, phase: str, *arguments: Any, under: Sequence[str] = (), **env: str
    ) -> Result:
        report = WORK / f"{stage}.xml"
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"]
        result = self.run(
            stage, phase, [*under, PYTHON, "-m", "pytest", *options, *arguments], **env
        )
        if result.status == "passed":
            cases = ElementTree.parse(report).iter("testcase")
            if all(case.find("skipped") is not None for case in cases):
                result.status, result.detail = "FAILED", "every test was skipped"
        return result

    def build(self) -> Result:
        architecture = "9.0"
        if not self.rehearsal:
            found = self.run("find the GPU", "build", [PYTHON, "-c", FIND_ARCHITECTURE])
            if found.status != "passed":
                return found
            architecture = found.detail
        command = [PYTHON, "setup.py", "build_ext", "--inplace"]
        built = self.run(
            "build", "build", command, LEADNET_CUDA="1", TORCH_CUDA_ARCH_LIST=architecture
        )
        if built.status != "passed":
            return built
        # Without this, the ops could fall back to their twins and pass every test.
        load = "import sys, leadnet_ext.native as native; sys.exit(native.CUDA_PROBLEM)"
        loaded = self.run("load", "build", [PYTHON, "-c", load])
        built.detail = f"for compute capability {architecture}"
        return built if loaded.status == "passed" else loaded

    def wheels(self) -> Result:
        if wheels := sorted(ROOT.glob("wheels/*.whl")):
            pip = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "--no-index"]
            options = ["--root-user-action=ignore", "--no-deps", "--target", WORK / "site"]
            return self.run("wheels", "build", [*pip, *options, *wheels])
        result = self.run("wheels", "build", [PYTHON, "-c", "import pytorch_metric_learning"])
        if result.status != "passed":
            result.detail = "no pytorch-metric-learning: run `make gpu-wheels`, and bring wheels/"
        return result

    def sanitize(self, tool: str) -> Result:
        program = find_sanitizer()
        if program is None or self.rehearsal:
            return Result(tool, "NOT RUN", detail="needs compute-sanitizer and a GPU")
        under = [program, f"--tool={tool}", "--kernel-name=kns=leadnet", "--error-exitcode=1"]
        under += ["--report-api-errors=no", "--launch-timeout=120"]
        tests = ["python_tests/cuda/test_tiles.py", "-m", "not slow"]
        # With an allocation per tensor, an overrun cannot hide in a cached block.
        return self.pytest(tool, "checks", *tests, under=under, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    def benchmark(self, stage: str, phase: str, *options: str) -> Result:
        common = ["--quick", "--draws=0", "--benchmark-quiet", "--device", self.device]
        common += ["-k", TARGETED]
        return self.pytest(stage, phase, *BENCHMARKS, *common, *options)

    def checks(self) -> list[Result]:
        """These share the GPU, since none is timed."""
        simulator = ["-p", "python_tests.cuda.plugin"] if "LEADNET_CUDA_SIM" in self.env else []
        workers = ["-n", str(min(6, (os.cpu_count() or 2) // 2))]

        def tests(stage: str, path: str, *arguments: str) -> Result:
            path = f"python_tests/{path}"
            return self.pytest(stage, "checks", path, *simulator, *arguments, OMP_NUM_THREADS="1")

        heads = "cuda/test_heads.py"
        on_device = ["-m", "not slow"] if self.rehearsal else ["-k", "cuda"]
        stages = [
            lambda: tests("op tests", "ops", *on_device, *workers),
            lambda: tests("tile tests", "cuda/test_tiles.py"),
            lambda: tests("head tests", heads, "-k", "not streams and not graphs"),
            lambda: self.on_a_gpu("side streams", lambda s: tests(s, heads, "-k", "streams")),
            lambda: self.on_a_gpu("graph capture", lambda s: tests(s, heads, "-k", "graphs")),
            lambda: self.sanitize("memcheck"),
            lambda: self.sanitize("racecheck"),
            # Leaves torch.compile's cache warm for the timed runs.
            lambda: self.benchmark("compile baselines", "checks"),
        ]
        with ThreadPoolExecutor(min(len(stages), max(1, (os.cpu_count() or 2) // 2))) as pool:
            return list(pool.map(lambda stage: stage(), stages))

    def on_a_gpu(self, stage: str, run: Any) -> Result:
        return Result(stage, "NOT RUN", detail="needs a GPU") if self.rehearsal else run(stage)

    def all(self) -> list[Result]:
        results = [self.build(), self.wheels()]
        if results[0].status != "passed":
            return [*results, Result("all other stages", "NOT RUN", detail="they need the build")]
        results += self.checks()
        eager, graph = (f"--ratios-json={WORK / mode}.json" for mode in ("eager", "graph"))
        results.append(self.benchmark("eager benchmarks", "eager", eager))
        results.append(
            self.on_a_gpu(
                "graph benchmarks", lambda s: self.benchmark(s, "graph", "--graph", graph)
            )
        )
        return results


def stop(process: subprocess.Popen) -> None:
    """End a stage and its children. An interrupt first lets pytest report what it has."""
    for sent in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, sent)
                process.wait(5)


def find_sanitizer() -> str | None:
    nvcc = shutil.which("nvcc")
    beside_nvcc = nvcc and shutil.which("compute-sanitizer", path=Path(nvcc).resolve().parent)
    return shutil.which("compute-sanitizer") or beside_nvcc


def report(results: list[Result], seconds: float) -> None:
    ratios = {path.stem: json.loads(path.read_text()) for path in sorted(WORK.glob("*.json"))}
    logs = [result for result in results if result.log.exists()]
    texts = {result.stage: result.log.read_text(errors="replace") for result in logs}
    if out := os.environ.get("OUT"):
        Path(out).mkdir(parents=True, exist_ok=True)
        record = {"version": 1, "seconds": seconds, "stages": [asdict(r) for r in results]}
        Path(out, "gpu-check.json").write_text(
            json.dumps(record | {"benchmarks": ratios}, indent=1)
        )
        log = "".join(f"\n===== {stage}\n{text}" for stage, text in texts.items())
        Path(out, "gpu-check.log").write_text(log)

    for result in logs:
        if result.status != "passed":
            print(f"\n===== {result.stage}: the end of {result.log.relative_to(ROOT)}")
            print("\n".join(line[:160] for line in texts[result.stage].splitlines()[-15:]))
    for mode, run in ratios.items():
        print(f"\n{mode} on {run['machine']}: the fused time, and each baseline's time over it")
        for op in run["ops"]:
            for row in op["shapes"]:
                times = ", ".join(f"{form} {x:.1f}x" for form, x in row["ratios"].items())
                fused = row["seconds"].get("fused", float("nan")) * 1e3
                print(f"  {op['op']:<42}{row['shape']:<42}{fused:8.3f} ms  {times}")
    print()
    for result in results:
        print(f"{result.stage:<19}{result.status:<10}{result.seconds:5.0f} s  {result.detail[:80]}")
    print(f"{'total':<29}{seconds:5.0f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU or deadlines: build for sm_90, and run what can run on the CPU",
    )
    check = Check(parser.parse_args().rehearse)
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    results = check.all()
    report(results, round(time.monotonic() - check.start, 1))
    allowed = {"passed", "NOT RUN"} if check.rehearsal else {"passed"}
    return int(any(result.status not in allowed for result in results))


if __name__ == "__main__":
    sys.exit(main())
