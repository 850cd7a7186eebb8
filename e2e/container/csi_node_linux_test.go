package container

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/csidriver"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestCSINodeIsRepaired(t *testing.T) {
	n := startCSINode(t)
	const rack = "example.com/rack"
	d := n.startDriver("disk", attached(), csidriver.Options{Topology: map[string]string{rack: "a"}})
	entry := d.entry()
	entry.TopologyKeys = []string{rack}
	n.awaitCSINode(entry)
	d.volume("db")

	// The attacher needs it.
	expect.NoError(t, n.Admin.StorageV1().CSINodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	pod := n.Run(n.podWith(claimed("db"), idle))

	old := n.Object().UID
	expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	again := n.AwaitNode("be registered again", func(node *v1.Node) bool { return node.UID != old })
	d.expectInUseThroughout("db")
	expect.Equal(t, "its topology", again.Labels[rack], "a")
	n.awaitCSINode(entry)
	n.prints(n.podWith(claimed("db"), "echo served"), "served")
	n.remove(pod)
	d.awaitUndone()

	// A driver's entry is immutable, and the agent never sees this one leave.
	n.Kill()
	d.Stop()
	d.MaxVolumes, entry.Allocatable = 3, &storagev1.VolumeNodeResources{Count: new(int32(3))}
	expect.NoError(t, d.Start())
	n.Start()
	n.awaitCSINode(entry)

	rival := n.startDriver("rival", unattached(), csidriver.Options{Topology: map[string]string{rack: "b"}})
	n.AwaitLog("topology value collision")
	n.awaitCSINode(entry)
	d.Stop()
	n.awaitCSINode()
	n.Kubectl("label", "node", n.Name, rack+"-")
	entry = rival.entry()
	entry.TopologyKeys = []string{rack}
	n.awaitCSINode(entry)
}

func TestCSIWithARoleThatLacksItsRights(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	user := n.Name + "-user"
	n.ActAs(controlplane.User{Name: user})
	for _, group := range []string{"", "coordination.k8s.io", "authentication.k8s.io", "authorization.k8s.io"} {
		n.Grant(user, rbacv1.PolicyRule{APIGroups: []string{group}, Resources: []string{"*"}, Verbs: []string{"*"}})
	}
	n.Start()
	n.prints(n.pod("echo served"), "served")
	expect.Lacks(t, "the log", n.AgentLog(), "forbidden")
	doctor := func() (findings []string) {
		out, _ := n.Subcommand("doctor").Output() // The tests' host may fail other checks.
		for line := range strings.Lines(string(out)) {
			if fields := strings.Fields(line); len(fields) > 1 && fields[1] == "permission" && fields[0] != "ok" && strings.Contains(line, storagev1.GroupName) {
				findings = append(findings, fields[0])
			}
		}
		return findings
	}
	expect.Equal(t, "doctor's findings", doctor(), []string{"warn", "warn", "warn"})

	d := n.startDriver("disk", attached(), csidriver.Options{})
	d.volume("db")
	pod := n.Create(n.podWith(claimed("db"), idle))
	n.awaitMountFailure(pod, `cannot list resource "csidrivers"`)
	expect.Equal(t, "warnings", strings.Count(n.AgentLog(), "cannot write the CSINode"), 1)
	expect.Lacks(t, "the log", n.AgentLog(), "Failed to watch")

	n.Kubectl("apply", "--filename=../../deploy/kubernetes/volumes.yaml")
	n.Kubectl("create", "clusterrolebinding", user, "--clusterrole=vkubelet-volumes", "--user="+user)
	n.Await(pod, "be Ready", harness.Ready)
	expect.Equal(t, "doctor's findings with the role", doctor(), nil)
}
