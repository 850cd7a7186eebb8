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

// configure adds settings to the env file, where a later line overrides an earlier one.
func (s *story) configure(t *testing.T, settings ...string) {
	t.Helper()
	_, err := s.vm.try(t.Context(), "cat >>"+envFile, strings.NewReader(strings.Join(settings, "\n")+"\n"))
	expect.NoError(t, err)
}

func (s *story) badConfiguration(t *testing.T) {
	s.configure(t, "VKUBELET_PROVIDER=contaner")
	s.vm.run(t, "! systemctl start "+agentUnit)
	// A unit that is going to restart is "activating", never "failed".
	expect.Equal(t, "the agent", s.vm.run(t, show(agentUnit, "ActiveState", "ExecMainStatus", "NRestarts")), "failed 2 0")
	s.vm.await(t, "journalctl --unit="+agentUnit+" | grep -c 'VKUBELET_PROVIDER.*contaner'", "1")
	s.vm.run(t, "sed -i /contaner/d "+envFile+"; systemctl stop "+keeperUnit)
}

func (s *story) join(t *testing.T) {
	// The API server's certificate has this name, and not the address.
	const server = "kubernetes.default.svc"
	s.vm.run(t, fmt.Sprintf("echo %s %s >>/etc/hosts", hostIP, server))
	s.kubectl(t, "apply", "--filename=../../deploy/kubernetes/join.yaml")
	expect.NoError(t, s.PublishClusterInfo(t.Context()))
	var err error
	s.token, err = s.NewToken(t.Context(), "system:bootstrappers:vm")
	expect.NoError(t, err)
	s.configure(t,
		"VKUBELET_SERVER="+server+":"+apiPort, "VKUBELET_TOKEN="+s.token, "VKUBELET_CA_CERT_HASH="+s.CAHash(),
		"VKUBELET_PROVIDER=container", "VKUBELET_POD_NETWORK=bridge", "VKUBELET_PLAIN_HTTP_REGISTRIES="+registryHost,
		// The API server comes in through a forwarded port.
		"VKUBELET_NODE_IP=127.0.0.1", fmt.Sprint("KUBELET_PORT=", s.vm.kubeletPort),
	)
	s.vm.run(t, "systemctl enable --now "+agentUnit)
	// The command returns only once the Node exists.
	s.kubectl(t, "patch", "node", nodeName, "--patch", `{"spec": {"podCIDR": "10.244.0.0/24"}}`)
	s.awaitReadyNode(t)

	expect.Contains(t, "the status line", s.vm.run(t, show(agentUnit, "StatusText")), nodeName)
	for whose, pid := range map[string]string{"the stand-in's": show(keeperUnit, "MainPID"), "the keeper's": "cat /var/lib/vkubelet/keeper/lock"} {
		environ := s.vm.run(t, "cat /proc/$("+pid+")/environ")
		expect.Contains(t, whose+" environment", environ, "GOTRACEBACK=")
		expect.Lacks(t, whose+" environment", environ, s.token)
	}
	expect.Lacks(t, "the journal", s.vm.run(t, "journalctl --unit='vkubelet*'"), s.token)
}

func (s *story) awaitNewAgent(t *testing.T, oldPID string) {
	t.Helper()
	s.vm.await(t, fmt.Sprintf("test $(%s) != %s; %s", show(agentUnit, "MainPID"), oldPID, show(agentUnit, "ActiveState")), "active")
}

func (s *story) keeperRestart(t *testing.T) {
	before, agent := s.running(t), s.vm.run(t, show(agentUnit, "MainPID"))
	s.vm.run(t, "systemctl restart "+keeperUnit)
	s.expectUndisturbed(t, before)

	s.vm.run(t, "systemctl kill --kill-whom=main --signal=KILL "+keeperUnit)
	s.vm.await(t, show(keeperUnit, "ActiveState", "NRestarts"), "active 1")
	s.expectUndisturbed(t, before)
	expect.Equal(t, "the agent's PID", s.vm.run(t, show(agentUnit, "MainPID")), agent)
}

func (s *story) agentCrash(t *testing.T) {
	before, agent := s.running(t), s.vm.run(t, show(agentUnit, "MainPID"))
	fed := show(agentUnit, "WatchdogTimestampMonotonic")
	s.vm.await(t, fmt.Sprintf("test $(%s) -gt %s; %s", fed, s.vm.run(t, fed), show(agentUnit, "MainPID")), agent)

	// The watchdog's signal must not look like a configuration error.
	s.vm.run(t, "systemctl kill --kill-whom=main --signal=ABRT "+agentUnit)
	s.awaitNewAgent(t, agent)
	s.expectUndisturbed(t, before)
}

func (s *story) doctor(t *testing.T) {
	report := s.vm.run(t, "vkubelet doctor")
	t.Log(report)
	expect.Lacks(t, "the report", report, s.token)
}

func (s *story) reboot(t *testing.T) {
	bootID := s.awaitReadyNode(t).Status.NodeInfo.BootID
	s.vm.shutDownForReboot(t)
	console, err := os.ReadFile(s.vm.console)
	expect.NoError(t, err)
	expect.Lacks(t, "the console at the shutdown", string(console), "Failed to remount")

	// The boot finishes without the API server, and the agent waits for it.
	s.StopAPIServer()
	s.vm.await(t, show("multi-user.target", "ActiveState"), "active")
	s.vm.await(t, show(agentUnit, "StatusText")+" | grep -ci waiting", "1")
	expect.Equal(t, "the agent", s.vm.run(t, show(agentUnit, "ActiveState", "SubState", "NRestarts")), "activating start 0")

	expect.Equal(t, "what the pod did at the shutdown", s.vm.run(t, "cat "+evidenceDir+"/shutdown"), "preStop\nTERM")
	journal := s.vm.run(t, "journalctl --boot=-1 --output=cat --identifier=systemd")
	_, shutdown, _ := strings.Cut(journal[max(0, strings.LastIndex(journal, "Started "+agentUnit)):], "systemctl reboot")
	during, after, _ := strings.Cut(shutdown, "Stopped "+agentUnit)
	outlasting := []string{"Stopping " + keeperUnit, "Stopping systemd-networkd.service", "Unmounting var-lib-vkubelet"}
	expect.Lacks(t, "the shutdown before the agent's end", during, outlasting...)
	expect.Contains(t, "the shutdown after the agent's end", after, outlasting...)

	expect.NoError(t, s.StartAPIServer(t.Context()))
	for _, name := range lastingPods() {
		pod := s.awaitPod(t, name, "be back", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
		expect.Equal(t, name+"'s restarts", harness.StatusOf(pod, "main").RestartCount, 1)
		// The keeper that started it has been stopped since, and a later one killed.
		expect.Equal(t, name+"'s last run", harness.Ending(harness.StatusOf(pod, "main").LastTerminationState), "Completed 0")
	}
	if s.awaitReadyNode(t).Status.NodeInfo.BootID == bootID {
		t.Errorf("the Node still has the boot ID %q", bootID)
	}
	expect.Equal(t, "the container's limits", s.exec(t, "web", showLimits), resizedLimits)
	expect.Equal(t, "the agent", s.vm.run(t, show(agentUnit, "ActiveState", "NRestarts")), "active 0")
}
