package e2e

import (
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/shirou/gopsutil/v4/mem"
	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
)

const providerKey = "virtual-kubelet.io/provider"

// expectComplete checks what a Node of the process provider must have from its first write.
func (n *node) expectComplete(node *v1.Node) {
	t := n.t
	t.Helper()
	for key, want := range map[string]string{
		"type": "virtual-kubelet", providerKey: "process",
		v1.LabelHostname: n.Name, v1.LabelOSStable: runtime.GOOS, v1.LabelArchStable: runtime.GOARCH,
	} {
		equal(t, "label "+key, node.Labels[key], want)
	}
	taint := v1.Taint{Key: providerKey, Value: "process", Effect: v1.TaintEffectNoSchedule}
	equal(t, "tainted", slices.Contains(node.Spec.Taints, taint), true)
	equal(t, "has its address", slices.Contains(node.Status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: "127.0.0.1"}), true)
	equal(t, "has a port", node.Status.DaemonEndpoints.KubeletEndpoint.Port > 0, true)
	equal(t, "has room for pods", node.Status.Allocatable.Pods().Value() > 0, true)
	equal(t, "Ready", nodeCondition(node, v1.NodeReady).Status, v1.ConditionTrue)
}

func (n *node) patchNode(patch string, subresource ...string) {
	n.t.Helper()
	_, err := n.admin.CoreV1().Nodes().Patch(n.t.Context(), n.Name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	check(n.t, err)
}

func ownedBy(node *v1.Node) func(*coordinationv1.Lease) bool {
	return func(lease *coordinationv1.Lease) bool {
		return len(lease.OwnerReferences) == 1 && lease.OwnerReferences[0].UID == node.UID
	}
}

func TestNodeIsCompleteAndTaintedFromItsFirstWrite(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	node := n.awaitNode("exist", func(*v1.Node) bool { return true })
	n.expectComplete(n.nodeHistory.of(node.UID)[0])

	memory, err := mem.VirtualMemory()
	check(t, err)
	equal(t, "CPUs", node.Status.Capacity.Cpu().Value(), int64(runtime.NumCPU()))
	equal(t, "memory", node.Status.Capacity.Memory().Value(), int64(memory.Total))
	for _, kind := range []v1.NodeConditionType{v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure} {
		equal(t, "has "+string(kind), nodeCondition(node, kind).Status != "", true)
	}
	server, err := n.admin.Discovery().ServerVersion()
	check(t, err)
	kubelet, err := utilversion.ParseSemantic(node.Status.NodeInfo.KubeletVersion)
	check(t, err)
	if kubelet.GreaterThan(utilversion.MustParseSemantic(server.GitVersion)) {
		t.Errorf("kubeletVersion %s is newer than the API server's %s", kubelet, server.GitVersion)
	}
}

func TestNodeTakesItsSettings(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_NODE_LABELS=team=a,rack=7", "VKUBELET_ZONE=z1", "VKUBELET_REGION=r1",
		"VKUBELET_INSTANCE_TYPE=big", "VKUBELET_PROVIDER_ID=lab://1", "VKUBELET_DISABLE_TAINT=true",
		"VKUBELET_CPU=3", "VKUBELET_MEMORY=5Gi", "VKUBELET_PODS=9", "VKUBELET_EXTENDED_RESOURCES=example.com/gpu=2")
	node := n.object()
	for key, want := range map[string]string{
		"team": "a", "rack": "7", v1.LabelTopologyZone: "z1", v1.LabelTopologyRegion: "r1", v1.LabelInstanceTypeStable: "big",
	} {
		equal(t, "label "+key, node.Labels[key], want)
	}
	for name, want := range map[v1.ResourceName]string{"cpu": "3", "memory": "5Gi", "pods": "9", "example.com/gpu": "2"} {
		equal(t, "capacity of "+string(name), node.Status.Capacity[name], resource.MustParse(want))
	}
	equal(t, "provider ID", node.Spec.ProviderID, "lab://1")
	equal(t, "tainted", slices.ContainsFunc(node.Spec.Taints, func(taint v1.Taint) bool { return taint.Key == providerKey }), false)
}

func TestNodeRenewsItsLeaseAndRecreatesIt(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	first := n.awaitLease("belong to the Node", ownedBy(n.object()))
	n.awaitLease("be renewed", func(lease *coordinationv1.Lease) bool { return first.Spec.RenewTime.Before(lease.Spec.RenewTime) })
	check(t, n.admin.CoordinationV1().Leases(v1.NamespaceNodeLease).Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	n.awaitLease("come back", func(lease *coordinationv1.Lease) bool { return lease.UID != first.UID })
}

func TestNodeWithoutALeaseHeartbeatsThroughItsStatus(t *testing.T) {
	t.Parallel()
	n := startNode(t, "VKUBELET_NODE_LEASE=false")
	first := nodeCondition(n.object(), v1.NodeReady).LastHeartbeatTime.Add(5 * time.Second)
	n.awaitNode("heartbeat", func(node *v1.Node) bool { return nodeCondition(node, v1.NodeReady).LastHeartbeatTime.After(first) })
	leases, err := n.admin.CoordinationV1().Leases(v1.NamespaceNodeLease).List(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=" + n.Name})
	check(t, err)
	equal(t, "leases", len(leases.Items), 0)
}

func TestPitfallExistingNodeAndLeaseAreAdopted(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	before := n.object()
	lease := n.awaitLease("exist", ownedBy(before))
	n.kill()
	n.Env = append(n.Env, "VKUBELET_NODE_LABELS=added=later", "VKUBELET_TAINT_VALUE=changed")
	n.start()
	after := n.awaitNode("get the new label", func(node *v1.Node) bool { return node.Labels["added"] == "later" })
	equal(t, "UID", after.UID, before.UID)
	n.awaitLease("be renewed", func(now *coordinationv1.Lease) bool {
		return now.UID == lease.UID && lease.Spec.RenewTime.Before(now.Spec.RenewTime)
	})
	// A node may not change its own taints.
	n.awaitLog("kubectl taint")
}

// This is also what a cloud's node controller does to a node that it does not know.
func TestPitfallDeletedNodeIsRegisteredAgain(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod, before := n.run(n.pod("survivor", idle)), n.object()
	check(t, n.admin.CoreV1().Nodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	after := n.awaitNode("come back", func(node *v1.Node) bool { return node.UID != before.UID })
	n.expectComplete(n.nodeHistory.of(after.UID)[0])
	n.awaitLease("belong to the new Node", ownedBy(after))
	equal(t, "the container", statusOf(n.get(pod), "main").State, statusOf(pod, "main").State)
}

func TestPitfallRealKubeletsNodeIsNeverTakenOver(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_STARTUP_TIMEOUT=20s")
	before, err := n.admin.CoreV1().Nodes().Create(t.Context(), &v1.Node{
		ObjectMeta: named(n.Name),
		Status: v1.NodeStatus{
			NodeInfo:   v1.NodeSystemInfo{KubeletVersion: "v1.34.3", ContainerRuntimeVersion: "containerd://2.1.4"},
			Conditions: []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue, LastHeartbeatTime: metav1.Now()}},
		},
	}, metav1.CreateOptions{})
	check(t, err)
	pod := n.create(n.pod("not-ours", "note ran yes"))

	code, output := runToExit(t, n.Agent)
	equal(t, "exit code", code, 1)
	contains(t, "the output", output, n.Name, "VKUBELET_NODE_NAME")
	equal(t, "node info", n.object().Status.NodeInfo, before.Status.NodeInfo)
	equal(t, "the other kubelet's pod", n.get(pod).Status, pod.Status)
	equal(t, "its pod ran here", exists(n.scratch("ran")), false)
	n.deleteWithin(pod, 0)
}

func TestPitfallLiveAgentsNodeIsNeverTakenOver(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod, before := n.run(n.pod("once", "note starts $$; "+idle)), n.object()

	twin := newNode(t, "VKUBELET_NODE_NAME="+n.Name, "VKUBELET_STARTUP_TIMEOUT=45s")
	twin.actAs(controlplane.Node(n.Name))
	code, output := runToExit(t, twin.Agent)
	equal(t, "exit code", code, 1)
	contains(t, "the output", output, n.Name, "VKUBELET_NODE_NAME")
	equal(t, "endpoint", n.object().Status.DaemonEndpoints, before.Status.DaemonEndpoints)
	equal(t, "starts", len(n.notes("starts", 1)), 1)
	equal(t, "the pod", n.get(pod).Status, pod.Status)
}

func TestPitfallOthersNodeFieldsAreKept(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	n.kubectl("taint", "node", n.Name, "example.com/theirs=yes:PreferNoSchedule")
	n.patchNode(`{"metadata": {"labels": {"theirs": "yes"}, "annotations": {"theirs": "yes"}}, "spec": {"unschedulable": true}}`)
	n.patchNode(`{"status": {"conditions": [{"type": "Theirs", "status": "True"}], "capacity": {"example.com/theirs": "4"}}}`, "status")
	// A restart with new settings makes the agent write both halves of the Node.
	n.stop()
	n.Env = append(n.Env, "VKUBELET_NODE_LABELS=ours=yes", "VKUBELET_PODS=33")
	n.start()

	node := n.awaitNode("be rewritten", func(node *v1.Node) bool {
		return node.Labels["ours"] == "yes" && node.Status.Capacity.Pods().Value() == 33
	})
	equal(t, "label", node.Labels["theirs"], "yes")
	equal(t, "annotation", node.Annotations["theirs"], "yes")
	equal(t, "cordoned", node.Spec.Unschedulable, true)
	equal(t, "taint", slices.ContainsFunc(node.Spec.Taints, func(taint v1.Taint) bool { return taint.Key == "example.com/theirs" }), true)
	equal(t, "condition", nodeCondition(node, "Theirs").Status, v1.ConditionTrue)
	_, kept := node.Status.Capacity["example.com/theirs"]
	equal(t, "extended resource", kept, true)
}

func TestNodeServesOnlyItsNamespace(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Env = append(n.Env, "VKUBELET_NAMESPACE="+n.Name)
	n.start()
	n.createNamespace(n.Name + "-other")
	others := n.admin.CoreV1().Pods(n.Name + "-other")
	_, err := others.Create(t.Context(), n.pod("outside", "note outside yes; "+idle), metav1.CreateOptions{})
	check(t, err)
	n.output(n.pod("inside", "true"))

	outside, err := others.Get(t.Context(), "outside", metav1.GetOptions{})
	check(t, err)
	equal(t, "containers of the other namespace's pod", len(outside.Status.ContainerStatuses), 0)
	equal(t, "it ran", exists(n.scratch("outside")), false)
	check(t, others.Delete(t.Context(), "outside", *metav1.NewDeleteOptions(0)))
}
