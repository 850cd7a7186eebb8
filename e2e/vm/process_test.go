package vm

import (
	"fmt"
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	bothUnits = agentUnit + " " + keeperUnit
	// restartUnits also has systemd go over its cgroups.
	restartUnits = "systemctl stop " + bothUnits + "; systemctl daemon-reload; systemctl start " + agentUnit + "; systemctl restart " + keeperUnit
	greedy       = "dd if=/dev/zero of=/dev/null bs=200M count=1"
	// showCgroup prints the caller's.
	showCgroup = "cut -d: -f3 /proc/self/cgroup"
	asUser     = "runuser -u vkubelet -- env HOME=/home/vkubelet XDG_RUNTIME_DIR=/run/user/2000 "
)

func processPod(node, name, script, memory string) *v1.Pod {
	pod := limited(newPod("process", name, script), "500m", memory)
	pod.Spec.NodeName, pod.Spec.RestartPolicy = node, v1.RestartPolicyNever
	return pod
}

// checkProcessPods expects pods to be limited by cgroups in the group parent, and to
// outlast the script restart. It leaves the pod named after the node running.
func (s *story) checkProcessPods(t *testing.T, node, parent, restart string) {
	t.Helper()
	s.kubectl(t, "create", "secret", "generic", node, "--from-literal=key=sesame")
	pod := processPod(node, node, harness.Idle, "64Mi")
	harness.Mount(pod, "secret", harness.SecretVolume(node))
	harness.MainOf(pod).ReadinessProbe = &v1.Probe{
		ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"test", "-s", "secret/key"}}}, PeriodSeconds: 20, TimeoutSeconds: 60,
	}
	s.create(t, pod)
	s.awaitPod(t, node, "be Ready", harness.Ready)
	const find = `pid=$(pgrep -x sleep); group=$(cut -d: -f3 /proc/$pid/cgroup); cd /sys/fs/cgroup$group; `
	s.vm.await(t, find+`echo ${group%%_*} $(cat cpu.max memory.max memory.swap.max memory.oom.group ../pids.max)`,
		parent+"/vkubelet-"+node+" 50000 100000 67108864 0 1 4096")
	const describe = find + `echo $pid $group $(cat cpu.max memory.max)`
	before := s.vm.run(t, describe)

	s.vm.run(t, restart)
	expect.Equal(t, "the pod's process", s.vm.run(t, describe), before)
	expect.Equal(t, "an exec's cgroup", s.exec(t, node, showCgroup), strings.Fields(before)[1]+"\n")
	expect.Equal(t, "the Secret", s.exec(t, node, "cat secret/key; stat -fc ' on %T' secret/key"), "sesame on tmpfs\n")
	expect.Equal(t, "the limit that the pod sees", s.exec(t, node, "cat /sys/fs/cgroup$("+showCgroup+")/memory.max"), "67108864\n")
	keys := s.vm.run(t, "echo $(find /home/vkubelet /var/lib/vkubelet -path '*/pki/*' -type f)")
	expect.Contains(t, "the node's keys", keys, "/pki/")
	expect.Equal(t, "what the pod has of them", s.exec(t, node, "whoami >/dev/null && cat "+keys+" 2>/dev/null | wc -c"), "0\n")
	s.awaitPod(t, node, "be Ready", harness.Ready)
	s.compareWithCgroup(t, strings.Fields(before)[1])

	s.create(t, processPod(node, "greedy", greedy+"; idle", "32Mi"))
	expect.Equal(t, "ending", harness.Ending(harness.StatusOf(s.awaitPod(t, "greedy", "end", harness.Finished), "main").State), "OOMKilled 137")
	s.kubectl(t, "delete", "pod", "greedy")
}

// resetAsUser runs outside the delegated cgroup, as a login shell would.
func (s *story) resetAsUser(t *testing.T, node string) {
	t.Helper()
	s.vm.run(t, asUser+"VKUBELET_PROVIDER=process vkubelet reset")
	expect.Equal(t, "the pods' cgroups", s.vm.run(t, "find /sys/fs/cgroup -name 'vkubelet-"+node+"_*'"), "")
	s.kubectl(t, "delete", "pod", node, "--force")
	s.kubectl(t, "delete", "node", node)
}

func (s *story) delegatedSlice(t *testing.T) {
	dropIn, err := os.Open("../../deploy/systemd/unprivileged.conf")
	expect.NoError(t, err)
	defer dropIn.Close()
	_, err = s.vm.try(t.Context(), `useradd --create-home --uid 2000 vkubelet; cd /etc/systemd/system
		mkdir -p vkubelet{,-keeper}.service.d; tee vkubelet{,-keeper}.service.d/unprivileged.conf; systemctl daemon-reload`, dropIn)
	expect.NoError(t, err)
	s.configure(t, "VKUBELET_PROVIDER=process", "VKUBELET_NODE_NAME=vm-slice", "VKUBELET_STATIC_POD_PATH=")
	s.vm.run(t, "systemctl start "+agentUnit)
	s.checkProcessPods(t, "vm-slice", "/vkubelet.slice", restartUnits)
	expect.Equal(t, "what the agent's user has of the offline key", s.vm.run(t, asUser+"cat "+credential+" | wc -c"), "32")
	expect.Equal(t, "what the pod has of it", s.exec(t, "vm-slice", "cat "+credential+" 2>/dev/null | wc -c"), "0\n")
	// The units that follow have no credential.
	s.configure(t, "VKUBELET_OFFLINE_SECRETS=false")

	// An agent outside the slice cannot put an exec in the pod's cgroup, and watches it instead.
	s.vm.run(t, "systemctl stop "+agentUnit+"; systemd-run --unit=outside --uid=vkubelet --service-type=notify "+
		"--property=TimeoutStartSec=infinity --property=EnvironmentFile="+envFile+" --setenv=VKUBELET_START_KEEPER=false vkubelet")
	s.awaitPod(t, "vm-slice", "be Ready", harness.Ready)
	expect.Equal(t, "an exec's cgroup", s.exec(t, "vm-slice", showCgroup), "/system.slice/outside.service\n")
	s.exec(t, "vm-slice", `perl -e '$held = "x" x (64 << 20); sleep 600' >/dev/null 2>&1 &`)
	ended := s.awaitPod(t, "vm-slice", "end", harness.Finished)
	expect.Equal(t, "ending", harness.Ending(harness.StatusOf(ended, "main").State), "OOMKilled 137")

	s.vm.run(t, "systemctl stop outside "+keeperUnit)
	s.resetAsUser(t, "vm-slice")
	s.vm.run(t, "systemctl stop vkubelet.slice; cd /etc/systemd/system; rm -r vkubelet.service.d/unprivileged.conf vkubelet-keeper.service.d; systemctl daemon-reload")
}

func (s *story) userUnit(t *testing.T) {
	s.configure(t, "VKUBELET_NODE_NAME=vm-user")
	// The image lacks pam_systemd, which would set the variable.
	s.vm.run(t, fmt.Sprintf(`install -o vkubelet -m 600 %s /home/vkubelet/env
		mkdir -p /run/systemd/system/user@.service.d /run/systemd/user
		printf '[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/2000\n' >/run/systemd/system/user@.service.d/runtime.conf
		printf '[Service]\nType=notify\nExecStart=/usr/bin/vkubelet\nEnvironmentFile=/home/vkubelet/env\nKillMode=process\nTimeoutStartSec=infinity\n' >/run/systemd/user/node.service
		systemctl daemon-reload; systemctl start user@2000.service`, envFile))
	const systemctl = asUser + "systemctl --user "
	s.vm.run(t, systemctl+"start node")
	s.checkProcessPods(t, "vm-user", "/user.slice/user-2000.slice/user@2000.service", systemctl+"daemon-reload; "+systemctl+"restart node")

	s.vm.run(t, systemctl+"stop node")
	s.resetAsUser(t, "vm-user")
	s.vm.run(t, "systemctl stop user@2000.service")
}

func (s *story) processProvider(t *testing.T) {
	s.configure(t, "VKUBELET_PROVIDER=process", "VKUBELET_NODE_NAME=vm-process")
	s.vm.run(t, "systemctl enable --now "+agentUnit)
	s.checkProcessPods(t, "vm-process", "", restartUnits)
	expect.Equal(t, "the pod's OOM score", s.vm.run(t, "cat /proc/$(pgrep -x sleep)/oom_score_adj"), "0")

	const main = ` container="main" pod="vm-process"`
	s.exec(t, "vm-process", "dd if=/dev/zero of=file bs=1M count=4 conv=fsync status=none")
	expectWithin(t, "the bytes written", s.scrape(t, "/metrics/cadvisor").value(t, "container_fs_writes_bytes_total"+main), 4*mebibyte, 5*mebibyte)
	s.awaitPage(t, "/metrics/probes", `pod="vm-process"`)
	expect.Equal(t, "the running pods", s.scrape(t, "/metrics").value(t, "kubelet_running_pods"), 1)
	container := s.summary(t).Pods[0].Containers[0]
	expect.Equal(t, "the memory, used and available", *container.Memory.WorkingSetBytes+*container.Memory.AvailableBytes, 64*mebibyte)
}
