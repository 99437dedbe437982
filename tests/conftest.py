"""Fixtures that run the plugin as its users do."""

import importlib.metadata
import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PLUGIN = "pytest_njt.plugin"
REALLY_INSTALLED = any(entry.name == PLUGIN for entry in importlib.metadata.entry_points(group="pytest11"))


@dataclass
class Run:
    """A finished pytest run."""

    result: pytest.RunResult
    report: dict | None  # its JSON report, if it wrote one

    @property
    def ret(self):
        return self.result.ret

    @property
    def output(self):
        return "\n".join(self.result.outlines + self.result.errlines)

    @property
    def cases(self):
        return {case["id"]: case for case in self.report["cases"]}

    @property
    def findings(self):
        return [finding for case in self.report["cases"] for finding in case["findings"]]

    @property
    def rerun_commands(self):
        """The arguments of each command that the failures print."""
        lines = [line.partition("rerun: pytest ")[2] for line in self.result.outlines]
        return [shlex.split(line) for line in lines if line]

    def assert_outcomes(self, **counts):
        self.result.assert_outcomes(**counts)


class Project:
    """An empty project, in which pytest-njt is installed or, after `make_bare_checkout`, only importable.

    Runs are in this process unless `subprocess=True`, which costs an `import torch`. The ops run in a forked child
    either way, so a planted crash is safe. What a conftest.py does to torch or opdb stays in this process, though:
    patch with `plant`, which is undone after each run, and register ops and backends in a subprocess.
    """

    def __init__(self, pytester, monkeypatch, site):
        self.pytester = pytester
        self.path = pytester.path
        self._monkeypatch = monkeypatch
        self._site = site
        self._conftest = ""
        self._started = []
        pytester._sys_modules_snapshot = _Modules(self.path)  # or its teardown forgets what torch imported lazily
        self._set_import_path(*([] if REALLY_INSTALLED else [site]), ROOT)
        for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTORCH_TEST_WITH_DYNAMO", "CI"):
            monkeypatch.delenv(name, raising=False)

    def _set_import_path(self, *folders):
        self._monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
        others = [entry for entry in sys.path if entry != str(self._site)]
        self._monkeypatch.setattr(sys, "path", [*map(str, folders), *others])

    def make_bare_checkout(self):
        """No entry point: the checkout's own conftest.py loads the plugin."""
        self._set_import_path(ROOT)
        self._monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        self._monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
        self.conftest((ROOT / "conftest.py").read_text())

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def conftest(self, source):
        """Adds to the project's conftest.py."""
        self._conftest += textwrap.dedent(source) + "\n"
        self.write("conftest.py", self._conftest)

    def plant(self, name, body, file=None):
        """Replaces `torch.<name>`, from conftest.py or `file`. The body sees `real`, `args` and `kwargs`."""
        source = (
            "import ctypes, os, signal, sys, time\nimport torch\n\n"
            f"def planted{name}(*args, real=torch.{name}, **kwargs):\n"
            f"{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n\n"
            f"torch.{name} = planted{name}\n"
        )
        if file is None:
            self.conftest(source)
        else:
            self.write(file, source)

    def run(self, *args, subprocess=False, report=True):
        """Runs pytest. With `report`, also asks for the JSON report, and so for the op cases."""
        path = self.path / "njt-report.json"
        path.unlink(missing_ok=True)
        args = [*map(str, args), *([f"--njt-report={path}"] if report else [])]
        # xdist gives its workers the sys.path that this process started with.
        subprocess = subprocess or any(arg.startswith("-n") for arg in args)
        result = self.pytester.runpytest_subprocess(*args, timeout=600) if subprocess else self._run_here(args)
        return Run(result, json.loads(path.read_text()) if path.exists() else None)

    def _run_here(self, args):
        import torch

        # pytester forgets the modules that a run imported, and torch can't be imported twice.
        self._monkeypatch.setattr(self.pytester, "_Pytester__take_sys_modules_snapshot", lambda: _Modules(self.path))
        # Each run imports conftest.py anew, so each must find torch as it was.
        before = dict(vars(torch))
        try:
            return self.pytester.runpytest_inprocess(*args, no_reraise_ctrlc=True)
        finally:
            for name, value in before.items():
                if getattr(vars(torch).get(name), "__name__", None) == f"planted{name}":
                    setattr(torch, name, value)

    def start(self, *args):
        """Starts pytest in a process group of its own, with its output in a pipe."""
        process = subprocess.Popen(
            [sys.executable, "-m", "pytest", *map(str, args)],
            cwd=self.path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        self._started.append(process)
        return process

    def close(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            process.stdout.close()


class _Modules:
    """Forgets only the modules that came from the project's folder."""

    def __init__(self, folder):
        self._prefix = str(folder) + os.sep

    def restore(self):
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(self._prefix):
                del sys.modules[name]


@pytest.fixture(scope="session")
def _site(tmp_path_factory):
    """A folder with what installing adds to a checkout: the metadata that holds the entry point."""
    site = tmp_path_factory.mktemp("site")
    metadata = site / "pytest_njt-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: pytest-njt\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[pytest11]\n{PLUGIN} = {PLUGIN}\n")
    return site


@pytest.fixture
def njt(pytester, monkeypatch, _site):
    """A `Project` with the plugin installed."""
    project = Project(pytester, monkeypatch, _site)
    yield project
    project.close()


@pytest.fixture(params=["installed", "bare-checkout"])
def njt_either_way(request, njt):
    """A `Project` with the plugin installed, then one that loads it as a bare checkout does."""
    if request.param == "bare-checkout":
        njt.make_bare_checkout()
    return njt


@pytest.fixture(scope="session", autouse=True)
def _fit_to_fork():
    """Autograd starts its device threads at the first backward, and no fork can use it after that.

    In a CUDA build without a GPU, fake tensors make up a device. So the first backward has to come before them.
    """
    import torch

    if torch.cuda.device_count() == 0:
        torch.ones((), requires_grad=True).clone().backward()
