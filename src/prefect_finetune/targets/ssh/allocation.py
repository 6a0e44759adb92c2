"""A job on hosts that have only SSH. Its nodes run detached, so a connection that drops costs nothing."""

import shlex
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

from prefect_finetune.errors import MachineLost, TargetError, Unreachable
from prefect_finetune.keys import digest
from prefect_finetune.launch.daemon import BUSY
from prefect_finetune.targets.allocation import Allocation, Request, Status
from prefect_finetune.targets.base import Unknown
from prefect_finetune.targets.cluster.install import Installation
from prefect_finetune.targets.cluster.output import Tail, read_probes
from prefect_finetune.targets.cluster.shell import Finished, Shell, exports, path_word

_INSTALL_SECONDS = 3600
_NOT_INSTALLED = 69


@dataclass(frozen=True)
class Hosts:
    shells: list[Shell]
    folder: str
    python: str | None = None
    setup: list[str] = field(default_factory=list)
    torch_index_url: str | None = None

    @cached_property
    def _installation(self) -> Installation:
        return Installation(self.folder, self.torch_index_url)

    def _after_setup(self, shell: Shell, script: str, seconds: float = 120) -> Finished:
        # `module` exists only in a login shell.
        return shell.run("\n".join(["set -e", *self.setup, script]), seconds, login_shell=bool(self.setup))

    def install(self, shell: Shell) -> None:
        done = self._after_setup(shell, self._installation.script, _INSTALL_SECONDS)
        done.require("the environment could not be installed (set the target's python to use your own)")

    def run_node(self, shell: Shell, request: Request, arguments: str) -> Finished:
        own = self._installation
        python = path_word(self.python) if self.python else f"{own.is_there} || exit {_NOT_INSTALLED}\n{own.python}"
        return self._after_setup(shell, f"{exports(request.environment)}{python} {request.node_command()} {arguments}")

    def check(self, shell: Shell, request: Request) -> str:
        folder = path_word(self.folder)
        shell.run(f'mkdir -p -- {folder} && rm -- "$(mktemp -p {folder})"').require("folder is not writable")
        done = self.run_node(shell, request, "--probe")
        if done.status == _NOT_INSTALLED:
            raise Unknown("It answers. Its first job will install the environment.")
        (probe,) = read_probes(done, str(shell.host))
        return f"this version, the store, and {', '.join(probe.gpus) or 'no GPU'}"


class SshAllocation(Allocation):
    longest_poll_seconds = 30

    def __init__(self, hosts: Hosts, request: Request, is_new: bool) -> None:
        """A new one takes its hosts when it is asked for its status. Any other may be on any of them."""
        self._hosts = hosts
        self._request = request
        self._nodes: list[Shell] = []
        self._touched = set() if is_new else set(hosts.shells)
        self._unfit: dict[Shell, str] = {}
        self._installing: dict[Shell, Future[None]] = {}
        self._tails = {shell: Tail(f"{self._folder(shell)}/log") for shell in hosts.shells}

    def _folder(self, shell: Shell) -> str:
        """One for each host, since hosts may share a home."""
        return path_word(f"{self._hosts.folder}/jobs/{self._request.token}-{digest(shell.host)[:8]}")

    def _alive(self, shell: Shell) -> str:
        """A test for the node's process. It looks for the token too, since a process id is given out again."""
        pid = f"pid=$(cat {self._folder(shell)}/pid 2>/dev/null)"
        return f'{pid} && grep -qs -e {self._request.token} "/proc/$pid/cmdline"'

    def _claim(self, shell: Shell) -> str | None:
        """Start the next node there, or say what it waits for. Raises if the host will not do."""
        compute = self._request.compute
        node = len(self._nodes)
        install = self._installing.get(shell)
        if install and not install.done():
            return "is installing the environment"
        if install:
            install.result()
        if not shell.run(self._alive(shell)).status:  # an earlier try is still on its way out
            self._stop(shell)
            return "is busy"
        arguments = [f"--node={node}", f"--gpus={compute.gpus or 0}", f"--gpu-type={compute.gpu_type or ''}"]
        if self._request.emulate_gpus:
            arguments.append("--emulate-gpus")
        if node == 0:
            arguments.append(f"--address={shell.address}")
        self._touched.add(shell)
        done = self._hosts.run_node(shell, self._request, f"{shlex.join(arguments)} --detach={self._folder(shell)}")
        if done.status == _NOT_INSTALLED and not install:
            self._installing[shell] = ThreadPoolExecutor(1).submit(self._hosts.install, shell)
            return "is installing the environment"
        if done.status == BUSY:
            return "has too few free GPUs"
        done.require("the job did not start")
        return None

    def _gather(self) -> Status:
        """All the nodes or none: two jobs that each held some would wait for each other."""
        wanted = self._request.compute.nodes
        waits = {}
        for shell in self._hosts.shells:
            installing = sum(not each.done() for each in self._installing.values())
            if (
                shell in self._unfit
                or len(self._nodes) == wanted
                or (installing >= wanted and shell not in self._installing)
            ):
                continue
            try:
                if wait := self._claim(shell):
                    waits[shell] = f"{shell.host} {wait}"
                else:
                    self._nodes.append(shell)
            except TargetError as error:
                self._unfit[shell] = str(error) if isinstance(error, Unreachable) else f"{shell.host}: {error}"
        if len(self._nodes) == wanted:
            return self._placed
        while self._nodes:
            self._stop(self._nodes.pop(), "KILL")
        usable = len(self._hosts.shells) - len(self._unfit)
        if usable < wanted:
            problem = f"The job needs {wanted} of the target's hosts, and {usable} will do."
            return Status("stopped", TargetError(" ".join([problem, *self._unfit.values()])))
        return Status("waiting", detail="; ".join(waits.values()))

    @property
    def _placed(self) -> Status:
        passed_over = "".join(f". Passed over: {reason.rstrip('.')}" for reason in self._unfit.values())
        return Status("placed", detail=f"On {', '.join(str(shell.host) for shell in self._nodes)}{passed_over}")

    def status(self) -> Status:
        if not self._nodes:
            return self._gather()
        for shell in self._nodes:
            if shell.run(self._alive(shell)).status:
                return Status("stopped", MachineLost(f"The job's process on {shell.host} has ended."))
        return self._placed

    def new_output(self) -> str:
        return "".join(self._tails[shell].take(shell.run(self._tails[shell].command).out) for shell in self._nodes)

    def _stop(self, shell: Shell, signal: str = "TERM") -> bool:
        """Whether there was anything to stop."""
        return not shell.run(f'{self._alive(shell)} && kill -{signal} "$pid"').status

    def release(self) -> bool:
        stopping = False
        failure = None
        for shell in self._touched:
            try:
                stopping |= self._stop(shell)
            except Unreachable as error:
                failure = error
        if failure and not stopping:
            raise failure
        return not stopping
