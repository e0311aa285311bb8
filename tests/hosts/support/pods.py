"""The pods of the shipped Kubernetes manifest, as crun's containers on a test host.

The host's own programs stand in for the image. Everything else is as the manifest says.
"""

import json
import tempfile
import uuid
from pathlib import Path

import yaml

from lab.waiting import wait_for
from tests.hosts.support import system
from tests.hosts.support.node import PATH, PROJECT, VENV

_MANIFEST = {
    (item["kind"], item["metadata"]["name"]): item
    for item in yaml.safe_load_all((PROJECT / "etc/containers/kubernetes.yaml").read_text())
}
_IMAGE = ("/bin", "/sbin", "/lib", "/lib64", "/usr", "/etc", "/sys", "/dev", "/proc")
_CAPABILITIES = [
    *("CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_KILL", "CAP_NET_ADMIN"),
    *("CAP_NET_RAW", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_ADMIN", "CAP_SYS_NICE"),
]


def _bind(source, destination, *options):
    return {"source": str(source), "destination": str(destination), "options": ["rbind", *options]}


def _tmpfs(destination, *options):
    return {"type": "tmpfs", "source": "tmpfs", "destination": destination, "options": list(options)}


class Kubelet:
    """`secrets` has the files of each secret, by its name."""

    def __init__(self, test, node, secrets):
        self._test, self._node, self._secrets = test, node, secrets
        self._directory = Path(tempfile.mkdtemp(dir=node.host.cloud.directory))
        self._directory.chmod(0o755)
        # crun needs a tree of version 2 cgroups alone.
        node.host.run("mount", "-t", "cgroup2", "none", "/sys/fs/cgroup")
        node.host.run("mount", "--make-shared", "/run/netns")

    def _volume(self, volume):
        if "hostPath" in volume:
            self._node.path(volume["hostPath"]["path"]).mkdir(parents=True, exist_ok=True)
            return volume["hostPath"]["path"]
        directory = Path(tempfile.mkdtemp(dir=self._directory))
        directory.chmod(0o755)
        for source in volume["projected"]["sources"]:
            if secret := source.get("secret"):
                files = {item["path"]: self._secrets[secret["name"]][item["key"]] for item in secret["items"]}
            else:
                files = _MANIFEST["ConfigMap", source["configMap"]["name"]]["data"]
            for name, text in files.items():
                (directory / name).write_text(text)
        return directory

    def _config(self, spec, name):
        [container] = spec["containers"]
        assert spec["hostNetwork"] and spec["hostPID"] and container["securityContext"]["privileged"]
        uid = container["securityContext"].get("runAsUser", system.UID)
        volumes = {volume["name"]: self._volume(volume) for volume in spec["volumes"]}
        mounts = [
            *(_bind(path, path) for path in _IMAGE if Path(path).exists()),
            _tmpfs("/run", "mode=755"),
            _tmpfs("/tmp", "mode=1777"),
            _tmpfs("/var/lib/neutron", "mode=755", f"uid={system.UID}", f"gid={system.GID}"),
            _bind(PROJECT, PROJECT, "ro"),
        ]
        for mount in container["volumeMounts"]:
            options = ["ro"] if mount.get("readOnly") else []
            options += ["rshared" if mount.get("mountPropagation") == "Bidirectional" else "rprivate"]
            mounts.append(_bind(volumes[mount["name"]], mount["mountPath"], *options))
        held = _CAPABILITIES if uid == 0 else []
        return {
            "ociVersion": "1.0.2",
            "root": {"path": "root"},
            "mounts": mounts,
            "process": {
                "args": [str(VENV / "bin/l3agent"), *container["args"]],
                "cwd": "/",
                "env": [f"PATH={PATH}"],
                "user": {"uid": uid, "gid": uid},
                "capabilities": {"bounding": _CAPABILITIES, "permitted": held, "effective": held},
            },
            "linux": {
                "namespaces": [{"type": "mount"}],
                "rootfsPropagation": "rshared",
                "cgroupsPath": f"/{name}",
            },
        }

    def start(self, daemon_set):
        """Each start is a new pod, with none of the last one's own files."""
        spec = _MANIFEST["DaemonSet", daemon_set]["spec"]["template"]["spec"]
        name = f"{daemon_set}-{uuid.uuid4()}"
        bundle = self._directory / name
        (bundle / "root/var").mkdir(parents=True)
        (bundle / "root/var/run").symlink_to("../run")
        (bundle / "config.json").write_text(json.dumps(self._config(spec, name)))
        crun = ["crun", "--root", str(self._directory / "crun")]
        process = self._node.spawn(*crun, "run", "--bundle", bundle, name)
        pod = Pod(self._node, crun, name, spec["containers"][0], process)
        self._test.addCleanup(pod.kill)
        process.wait_for(pod.processes, f"the container of {daemon_set}")
        return pod


class Pod:
    def __init__(self, node, crun, name, container, process):
        self._node, self._crun, self._name, self._container = node, crun, name, container
        self._cgroup = node.path(f"/sys/fs/cgroup/{name}")
        self.process = process

    def processes(self):
        try:
            return set(map(int, (self._cgroup / "cgroup.procs").read_text().split()))
        except OSError:
            return set()

    def passes(self, probe):
        get = self._container[probe]["httpGet"]
        url = f"http://{get['host']}:{get['port']}{get['path']}"
        return self._node.run("curl", "--fail", "--max-time", "20", url).returncode == 0

    def exec(self, *command):
        """As the image's user."""
        return self._node.run(*self._crun, "exec", f"--user={system.UID}:{system.GID}", self._name, *command)

    def stop(self):
        """SIGTERM for the first process. When that has ended, the runtime kills the rest."""
        first = json.loads(self._node.run(*self._crun, "state", self._name).stdout)["pid"]
        self._node.run(*self._crun, "kill", self._name, "TERM")
        wait_for(lambda: first not in self.processes(), "the first process to end")
        self.kill()

    def kill(self):
        self._node.run(*self._crun, "delete", "--force", self._name)
        self.process.wait()
        wait_for(lambda: not self.processes(), "the container to be empty")
