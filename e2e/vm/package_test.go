package vm

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

// traces lists what an agent or its pods can leave on the machine.
const traces = `
findmnt --raw --noheadings --output TARGET | grep -E 'kubelet|netns|crun' || true
ip -brief link | cut -d' ' -f1
ip -4 route
iptables-save | grep -E '^-A|^:.* - ' || true
find /sys/fs/cgroup -name 'vkubelet*'
find /var/lib/vkubelet /var/log/pods /var/log/containers /run/vkubelet /run/crun -mindepth 1 2>/dev/null || true
find /var/lib/kubelet/pods /var/lib/kubelet/plugins/kubernetes.io /run/vkubelet-userns -mindepth 1 2>/dev/null || true
find /var/lib/cni -type f 2>/dev/null || true
ps -e -o comm= | grep -E 'vkubelet|keeper|sleep|crun|csi-driver|generic-device' || true
`

func (s *story) install(t *testing.T) {
	expect.Equal(t, "the cgroup file system", s.vm.run(t, "stat -f -c %T /sys/fs/cgroup"), "cgroup2fs")
	s.pristine = s.vm.run(t, traces)
	s.vm.run(t, "tar -xf /dev/vdb; dpkg --install first.deb")

	version := strings.Replace(s.vm.run(t, "dpkg-query --show --showformat '${Version}' vkubelet"), "~", "-", 1)
	expect.Contains(t, "vkubelet version", s.vm.run(t, "vkubelet version"), "vkubelet v"+version+" (")
	expect.Equal(t, "the env file", s.vm.run(t, "stat -c '%U %a' "+envFile), "root 600")
	expect.Equal(t, "systemd-analyze verify", s.vm.run(t, "systemd-analyze verify "+bothUnits+" "+shutdownUnit), "")
	expect.Equal(t, "the agent", s.vm.run(t, show(agentUnit, "ActiveState", "UnitFileState")), "inactive disabled")
	expect.Equal(t, "the keeper", s.vm.run(t, show(keeperUnit, "ActiveState")), "inactive")
}

// packages makes an archive of the package as first.deb, and as next.deb with a
// later version and another sample env file. Its folder programs has those of the plugins.
func packages(t *testing.T) string {
	t.Helper()
	out := t.TempDir()
	dir, next, archive := filepath.Join(out, "tree"), filepath.Join(out, "next.deb"), filepath.Join(out, "packages.tar")
	harness.Succeed(t, exec.Command("cp", *deb, filepath.Join(out, "first.deb")))
	harness.Succeed(t, exec.Command("dpkg-deb", "--raw-extract", *deb, dir))
	harness.Succeed(t, exec.Command("sed", "-i", "s/^Version: /&1:/", filepath.Join(dir, "DEBIAN", "control")))
	expect.NoError(t, os.WriteFile(filepath.Join(dir, envFile), []byte("# The next sample.\n"), 0o600))
	harness.Succeed(t, exec.Command("dpkg-deb", "--build", "--root-owner-group", "-Znone", dir, next))
	harness.Succeed(t, exec.Command("go", "build", "-o", filepath.Join(out, "programs", "csi-driver"), "../csidriver/serve"))
	plugin, err := tools.InstallDevicePlugin(t.Context(), "../tools", os.Stderr)
	expect.NoError(t, err)
	harness.Succeed(t, exec.Command("cp", plugin, filepath.Join(out, "programs")))
	harness.Succeed(t, exec.Command("tar", "-C", out, "-cf", archive, "first.deb", "next.deb", "programs"))
	return archive
}

func (s *story) upgrade(t *testing.T) {
	const settings = "stat -c %a " + envFile + "; sha256sum " + envFile
	before := s.running(t)
	agent, keeper, kept := s.vm.run(t, show(agentUnit, "MainPID")), s.vm.run(t, show(keeperUnit, "MainPID")), s.vm.run(t, settings)

	s.vm.run(t, "dpkg --install --force-confold next.deb")
	s.awaitNewAgent(t, agent)

	expect.Equal(t, "the agent's program", s.vm.run(t, "readlink /proc/$("+show(agentUnit, "MainPID")+")/exe"), "/usr/bin/vkubelet")
	expect.Equal(t, "the keeper's PID", s.vm.run(t, show(keeperUnit, "MainPID")), keeper)
	expect.Equal(t, "the env file", s.vm.run(t, settings), kept)
	s.expectUndisturbed(t, before)
	// systemd has reloaded, and with that gone over the cgroup tree.
	expect.Equal(t, "the container's limits", s.exec(t, "web", showLimits), resizedLimits)
}

// reset follows a removal of the package, which stops the units and must leave the pods and their volumes.
func (s *story) reset(t *testing.T) {
	mounts := s.vm.run(t, showCSIMounts)
	s.vm.run(t, "dpkg --remove vkubelet")
	s.expectVolume(t, mounts)
	s.expectDriverCalls(t, "")
	expect.Contains(t, "what runs without the units", s.vm.run(t, traces), "sleep", "vkubelet0", "/sys/fs/cgroup/vkubelet-vm")
	t.Log(s.vm.run(t, "dpkg --install --force-confold next.deb >/dev/null; vkubelet reset"))
	s.expectDriverCalls(t, strings.Repeat("NodeUnpublishVolume ", strings.Count(mounts, " "))+"NodeUnstageVolume")
	s.expectVolume(t, "")
	s.vm.await(t, traces, s.pristine)
}

func (s *story) remove(t *testing.T) {
	expect.Contains(t, "the removal", s.vm.run(t, "dpkg --remove vkubelet"), "vkubelet reset")
	for _, unit := range []string{agentUnit, keeperUnit, shutdownUnit} {
		expect.Equal(t, unit, s.vm.run(t, show(unit, "LoadState", "ActiveState", "MainPID")), "not-found inactive 0")
	}
	expect.Equal(t, "links to the units", s.vm.run(t, "find /etc/systemd -type l -name 'vkubelet*'"), "")

	// What the message advises.
	s.vm.run(t, "pgrep -x sleep; test -e /etc/vkubelet/offline-key.cred; dpkg --install next.deb; vkubelet reset; dpkg --purge vkubelet")
	expect.Equal(t, "what the purge left", s.vm.run(t, "find /etc -name 'vkubelet*'"), "")
	s.vm.await(t, traces, s.pristine)
	s.expectVolume(t, "")
}
