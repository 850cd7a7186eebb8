package vm

import (
	"fmt"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/expect"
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
