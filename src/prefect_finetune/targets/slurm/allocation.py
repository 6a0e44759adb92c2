"""A job on Slurm, through sbatch, squeue, scontrol and scancel. It never needs sacct."""

import re
import shlex
from dataclasses import dataclass, field

from prefect_finetune.errors import Cancelled, FinetuneError, MachineLost, OutOfMemory, TargetError, Unreachable
from prefect_finetune.targets.allocation import Allocation, Request, Status
from prefect_finetune.targets.base import Unknown
from prefect_finetune.targets.cluster.output import Tail, read_probes
from prefect_finetune.targets.cluster.shell import Shell, cause_in, exports, path_word
from prefect_finetune.targets.slurm.resources import Node, gpu_type_for, parse_gpus, resource_flags, usable_cpus

_WAITING = ("PENDING", "CONFIGURING")
_HOLDING = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")
_NEVER = re.compile("Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|Max\\w+PerJob")
_EARLY_SECONDS = 60
"""By which Slurm may send a warning early."""
_PROBED_NODES = 16


@dataclass(frozen=True)
class Cluster:
    shell: Shell
    python: str
    log_folder: str
    setup: list[str] = field(default_factory=list)
    options: dict[str, str | int | None] = field(default_factory=dict)
    """Of sbatch: partition, account, qos, time, mem."""
    extra_flags: list[str] = field(default_factory=list)
    cpus_per_process: int | None = None
    warning_seconds: int = 180
    mpirun: list[str] | None = None
    uses_gpus: bool = True

    def flags(self, *names: str) -> list[str]:
        return [
            f"--{name}={value}" for name, value in self.options.items() if value and name in (names or self.options)
        ]

    def ask(self, *command: str, doing: str) -> str:
        done = self.shell.run(shlex.join(command))
        if done.status == 127:
            where = self.shell.host or "this machine"
            raise TargetError(f"There is no {command[0]} on {where}. Set the target's login_host to a login node.")
        if done.status and re.search("Unable to contact|timed out", done.err):
            raise Unreachable(f"Slurm does not answer: {done.error_text}")
        return done.require(doing)

    def _sinfo(self, columns: str, *flags: str) -> list[list[str]]:
        """Return rows of the target's partition. `columns` is a format with | between its fields."""
        listing = self.ask("sinfo", "-h", "-o", f"{columns}|%P", *flags, *self.flags("partition"), doing="sinfo failed")
        rows = [line.split("|") for line in listing.splitlines() if "|" in line]
        return [row[:-1] for row in rows if self.options.get("partition") or row[-1].endswith("*")]

    def nodes(self) -> list[Node]:
        listing = self.ask("scontrol", "--oneliner", "show", "nodes", doing="scontrol failed")
        described = dict(re.findall(r"^NodeName=(\S+)(.*)", listing, re.MULTILINE))
        rows = {name: row for name, *row in self._sinfo("%N|%T|%B|%G", "-N") if name in described}
        return [
            Node(name, state, usable_cpus(described[name], most), parse_gpus(resources))
            for name, (state, most, resources) in rows.items()
        ]

    def _probe_flags(self, nodes: list[Node]) -> list[str]:
        """A partition of GPUs may refuse a job that asks for none."""
        return ["--gres=gpu:1"] if self.uses_gpus and any(node.gpus for node in nodes) else []

    def check_partition(self) -> str:
        name = self.options.get("partition")
        nodes = self.nodes()
        if not nodes:
            known = self.ask("sinfo", "-h", "-o", "%R", doing="sinfo failed").split()
            problem = f'no partition "{name}"' if name else "no default partition"
            raise TargetError(f"Slurm has {problem}. Set partition to one of: {', '.join(known)}.")
        states = [state for (state,) in self._sinfo("%a")]
        if "up" not in states:
            raise TargetError(f"The partition is {states[0]}. Choose another, or ask the cluster's owners.")
        flags = [*self.flags(), *self._probe_flags(nodes), *self.extra_flags]
        self.ask("sbatch", "--test-only", *flags, "--wrap=true", doing="Slurm would refuse a job")
        return f"{name or 'the default'}: {len(nodes)} nodes"

    def check_log_folder(self) -> str:
        folder = path_word(self.log_folder)
        self.shell.run(f'mkdir -p -- {folder} && rm -- "$(mktemp -p {folder})"').require("log_folder is not writable")
        return self.log_folder

    def check_nodes(self, request: Request) -> str:
        """Run a probe on each free node, which takes a moment there."""
        nodes = self.nodes()
        gpus = self._probe_flags(nodes)
        free = [node.name for node in nodes if node.state in ("idle", "mixed") and (node.gpus or not gpus)]
        free = free[:_PROBED_NODES]
        if not free:
            raise Unknown("No node is free, so none was asked.")
        flags = [*self.flags("partition", "account", "qos"), f"--nodelist={','.join(free)}", f"--nodes={len(free)}"]
        unshared = "{ echo 'log_folder is not writable there.' >&2; exit 1; }"
        inner = f"{self.prologue}test -w {path_word(self.log_folder)} || {unshared}\n"
        inner += f"exec {path_word(self.python)} {request.node_command('--probe')}"
        command = ["srun", *flags, *gpus, "--ntasks-per-node=1", "--time=2", "--immediate=30", *self.bash, "-c", inner]
        done = self.shell.run(exports(request.environment) + shlex.join(command), 180)
        if "Unable to allocate resources" in done.err:
            raise Unknown(f"Slurm gave no nodes to ask: {done.error_text}")
        hosts = sorted(probe.host for probe in read_probes(done, "the nodes"))
        return f"this version and the store on {', '.join(hosts)} ({len(hosts)} of {len(nodes)})"

    @property
    def bash(self) -> list[str]:
        return ["/bin/bash", "-l"] if self.setup else ["/bin/bash"]  # `module` exists only in a login shell

    @property
    def prologue(self) -> str:
        return "".join(f"{line}\n" for line in ["set -e", *self.setup, "set +e"])


def batch_script(cluster: Cluster, request: Request, node_options: list[str]) -> str:
    if cluster.mpirun is None:
        # Since Slurm 22.05 a step does not inherit the job's CPUs.
        start = 'srun --kill-on-bad-exit=1 --export=ALL --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}"'
    else:
        start = shlex.join(
            ["mpirun", "-n", str(request.compute.nodes), "--map-by", "ppr:1:node", "--bind-to", "none", *cluster.mpirun]
        )
    return (
        f"#!{' '.join(cluster.bash)}\n{cluster.prologue}"
        'first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)\n'
        'address=$(scontrol show node "$first" | grep -o "NodeAddr=[^ ]*" | cut -d= -f2)\n'
        "# The nodes get a signal to stop too, and need this shell to outlast their checkpoint.\n"
        "trap : TERM\n"
        f'{start} {path_word(cluster.python)} {request.node_command(*node_options)} --address="$address"\n'
    )


def _seconds(clock: str) -> float:
    """Parse [DAYS-]HOURS:MINUTES:SECONDS. Anything else is no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", clock)
    if not match:
        return float("inf")
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def why_ended(job: dict[str, str], warning_seconds: int, output: str) -> FinetuneError | None:
    """Return why a job ended, from what scontrol says of it, or None if it ended as it should."""
    state = job["JobState"]
    name = f"Slurm job {job['JobId']}"
    if job.get("Restarts", "0") != "0" or state.startswith("REQUEUE"):
        return MachineLost(f"{name} was requeued.")
    if state == "CANCELLED":
        return Cancelled(f"Someone cancelled {name}. Run it again to resume.")
    if state == "OUT_OF_MEMORY":
        return OutOfMemory(f"{name} ran out of memory. The target's memory sets what it gets.")
    if state not in ("COMPLETED", "FAILED", "TIMEOUT"):
        return MachineLost(f"{name} ended as {state}.")
    left = _seconds(job.get("TimeLimit", "")) - _seconds(job.get("RunTime", "00:00:00"))
    if state == "TIMEOUT" or (state == "COMPLETED" and left <= warning_seconds + _EARLY_SECONDS):
        return MachineLost(f"{name} reached its time limit.")
    if state == "FAILED":
        return TargetError(f"{name} failed ({job.get('ExitCode')}): {output or 'it left no log.'}")
    return None


class SlurmAllocation(Allocation):
    longest_poll_seconds = 30

    def __init__(self, cluster: Cluster, request: Request) -> None:
        self._cluster = cluster
        self._request = request
        self._name = f"finetune-{request.token}"
        self._log = f"{cluster.log_folder.rstrip('/')}/{self._name}.log"
        self._tail = Tail(path_word(self._log))
        self._id = self._caveat = ""

    def _queued(self) -> list[str]:
        return self._cluster.ask("squeue", "-h", f"--name={self._name}", "-o", "%i", doing="squeue failed").split()

    def submit(self) -> None:
        cluster = self._cluster
        flags = [f"--job-name={self._name}", f"--signal=TERM@{cluster.warning_seconds}", "--open-mode=append"]
        nodes = cluster.nodes()
        compute = self._request.compute
        flags += ["--export=ALL", *cluster.flags(), *resource_flags(compute, nodes, cluster.cpus_per_process)]
        # The driver does not know a site's own name for a GPU, so the node must not compare the two.
        node_options = ["--any-gpu-type"] if gpu_type_for(compute, nodes) else []
        if compute.gpu_type and not node_options:
            self._caveat = "; Slurm names no GPU types here, so gpu_type is checked on the node"
        # In this option Slurm reads % as a pattern, unless there is a backslash, which it then reads as an escape.
        log = self._log.replace("\\", "\\\\") if "\\" in self._log else self._log.replace("%", "%%")
        script = (
            "unset AWS_PROFILE AWS_DEFAULT_PROFILE\n"
            f"{exports(self._request.environment)}mkdir -p -- {path_word(cluster.log_folder)} &&\n"
            f"printf %s {shlex.quote(batch_script(cluster, self._request, node_options))} |\n"
            f"sbatch --parsable --output={path_word(log)} {shlex.join([*flags, *cluster.extra_flags])}"
        )
        self._id = cluster.shell.run(script).require("Slurm refused the job").split()[-1].partition(";")[0]

    def status(self) -> Status:
        done = self._cluster.shell.run(f"scontrol show job {shlex.quote(self._id)}")
        if "Invalid job id" in done.err:
            return Status("stopped", MachineLost(f"Slurm no longer knows job {self._id}."))
        if done.status:
            raise Unreachable(f"Slurm does not answer: {done.error_text}")
        job = dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", done.out)))  # the first wins: paths come later
        state = job["JobState"]
        reason = job.get("Reason", "None")
        detail = f"Slurm job {self._id} is {state}" + ("" if reason == "None" else f" ({reason})")
        if state in _WAITING and _NEVER.search(reason):
            return Status("stopped", TargetError(f"{detail}, and would never start. Check nodes and the target."))
        if job.get("Restarts", "0") == "0" and state in _WAITING:
            return Status("waiting", detail=detail)
        if state == "COMPLETING" or (job.get("Restarts", "0") == "0" and state in _HOLDING):
            return Status("placed", detail=f"{detail} on {job.get('NodeList')}{self._caveat}")
        ending = self._cluster.shell.run(f"tail -n 200 -- {path_word(self._log)}").out if state == "FAILED" else ""
        return Status("stopped", why_ended(job, self._cluster.warning_seconds, cause_in(ending)), detail)

    def new_output(self) -> str:
        return self._tail.take(self._cluster.shell.run(self._tail.command).out)

    def release(self) -> bool:
        if queued := self._queued():
            self._cluster.shell.run(shlex.join(["scancel", *queued]))
        return not queued
