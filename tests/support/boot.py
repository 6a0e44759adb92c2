"""Booting user data in QEMU, under Debian's kernel, systemd and cloud-init. The machine has no network device.

The files in `machine` stand for what AWS's image adds: the units of Docker and the ECS agent, and the `aws` command.
"""

import re
import shutil
import subprocess
from pathlib import Path

from tests.support import missing
from tests.support.environment import ROOT

SYSTEM = ROOT / ".tools/machine"
INSTANCE = "i-0123456789abcdef0"


def _root_disk(folder, files):
    subprocess.run(["cp", "--archive", "--link", SYSTEM, root := folder / "root"], check=True)
    shutil.copytree(Path(__file__).with_name("machine"), root, dirs_exist_ok=True)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, disk := folder / "root.img", "1G"], check=True)
    shutil.rmtree(root)
    return disk


def _nvme(serial, file):
    drive = f"if=none,id={serial},format=raw,cache=unsafe,file={file}"
    return ["-drive", drive, "-device", f"nvme,drive={serial},serial={serial}"]


class Boot:
    """Runs a machine until it has switched itself off. `lines` are what its stand-ins have said."""

    def __init__(self, folder, user_data, storage_gb=(), joins=True, task="", aws_refusals=()):
        if not (SYSTEM.exists() and shutil.which("qemu-system-x86_64")):
            missing("QEMU is not installed, or `make .tools/machine` has not been run")
        files = {
            "var/lib/cloud/seed/nocloud/user-data": user_data,
            "var/lib/cloud/seed/nocloud/meta-data": f"instance-id: {INSTANCE}\n",
            "var/lib/docker/agent-image": "",
            "etc/ecs/ecs.config": "",
            "etc/scenario": f"JOINS={joins} TASK='{task}'\n",
            "etc/aws-answers": "".join(f"{each}\n" for each in aws_refusals),
        }
        disks = _nvme("vol0", _root_disk(folder, files))
        for number, size in enumerate(storage_gb):
            with (file := folder / f"storage-{number}.img").open("wb") as sparse:
                sparse.truncate(size * 10**9)
            disks += _nvme(f"AWS{number}", file)
        machine = ["-accel", "tcg", "-m", "1024", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
        # The clock skips the time in which the machine sleeps, so its minutes are real ones and cost nothing.
        machine += ["-icount", "shift=0,sleep=off", "-rtc", "clock=vm"]
        machine += ["-serial", f"file:{folder / 'console'}", "-serial", f"file:{folder / 'said'}"]
        options = "root=/dev/nvme0n1 rw console=ttyS0 quiet panic=-1 mitigations=off systemd.mask=cloud-config.service"
        options += " systemd.journald.forward_to_console"
        kernel = ["-kernel", SYSTEM / "vmlinuz", "-append", options]
        try:
            subprocess.run(["qemu-system-x86_64", *machine, *disks, *kernel], check=True, timeout=900)
        finally:
            print((folder / "console").read_text(errors="replace")[-20_000:])
            for image in folder.glob("*.img"):
                image.unlink()
        self.lines = (folder / "said").read_text().splitlines()

    def said(self, program):
        """A stand-in's lines, without their times."""
        own = (line.removeprefix(f"{program}: ") for line in self.lines if line.startswith(f"{program}: "))
        return [re.sub(r" at \d+$", "", line) for line in own]

    def minutes(self, start):
        """When each line that starts so was said, in minutes since the boot."""
        return [int(line.rpartition(" at ")[2]) / 60 for line in self.lines if line.startswith(start)]
