"""Boots the virtual machine of tools/guest, in which `inside.py` does the testing."""

import os
import re
import subprocess
from pathlib import Path

import testtools
from testtools import content

_LIMIT = 7200
_KERNEL_ARGUMENTS = (
    "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off fsck.mode=skip systemd.getty_auto=no "
    "systemd.default_timeout_start_sec=900 systemd.default_device_timeout_sec=900"
)


class PackageHostTest(testtools.TestCase):
    def test_install_restart_and_reboot(self):
        image = Path(os.environ["GUEST_IMAGE"])
        console = image / "console"
        console.write_text("")
        self.addDetail("console", content.content_from_file(console))
        # Without the processor's help, /dev/kvm may open and then stop the guest at its first instructions.
        kvm = "-accel kvm" if re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()) else ""
        command = (
            f"qemu-system-x86_64 {kvm} -accel tcg -smp 1 -m 2G -nodefaults -nic none -display none "
            "-kernel kernel -initrd initrd -drive file=disk,format=raw,if=virtio,snapshot=on "
            "-device virtio-rng-pci -serial file:console -append"
        )
        subprocess.run(
            [*command.split(), _KERNEL_ARGUMENTS],
            cwd=image,
            stdin=subprocess.DEVNULL,
            timeout=_LIMIT,
            check=True,
        )
        lines = console.read_text(errors="replace").splitlines()
        self.assertIn("exit status 0", lines, "\n".join(lines[-5:]))
