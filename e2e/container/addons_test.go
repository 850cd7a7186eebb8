package container

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestAddOnsFindWhatTheyLookFor(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.Run(n.pod(idle))

	pins, err := filepath.Glob("/run/netns/cni-*")
	expect.NoError(t, err)
	inode := n.exec(pod, "stat -L -c %i /proc/self/ns/net")
	i := slices.IndexFunc(pins, func(pin string) bool {
		out, _ := exec.Command("stat", "-c", "%i", pin).Output() // Other tests' pods come and go.
		return strings.TrimSpace(string(out)) == inode
	})
	if i < 0 {
		t.Fatalf("none of %q is the pod's network namespace", pins)
	}
	expect.Contains(t, "the firewall", harness.Succeed(t, exec.Command("iptables-save")), ":KUBE-IPTABLES-HINT", "-A INPUT -j KUBE-FIREWALL")

	node := n.Object()
	expect.Equal(t, "the label type", node.Labels["type"], "")
	expect.Equal(t, "features", node.Status.Features, &v1.NodeFeatures{SupplementalGroupsPolicy: new(true)})
	expect.Equal(t, "the first runtime handler", node.Status.RuntimeHandlers[0].Name, "")
	if id, err := os.ReadFile("/etc/machine-id"); err == nil {
		expect.Equal(t, "machine ID", node.Status.NodeInfo.MachineID, strings.TrimSpace(string(id)))
	}

	n.remove(pod)
	expect.Equal(t, "the pin is left", exists(pins[i]), false)
	// A new agent patches the Node, with fields that the control plane is too old for.
	n.Stop()
	n.Start()
	if log := n.AgentLog(); strings.Contains(log, "unknown field") {
		t.Errorf("the API server's warnings are logged:\n%s", log)
	}
}
