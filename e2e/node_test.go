package e2e

import (
	"context"
	"errors"
	"os"
	"path/filepath"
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
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// expectComplete checks what a Node of the process provider must have from its first write.
func expectComplete(n *harness.Node, node *v1.Node) {
	t := n.T
	t.Helper()
	for key, want := range map[string]string{
		"type": "virtual-kubelet", providerKey: "process",
		v1.LabelHostname: n.Name, v1.LabelOSStable: runtime.GOOS, v1.LabelArchStable: runtime.GOARCH,
	} {
		expect.Equal(t, "label "+key, node.Labels[key], want)
	}
	expect.Equal(t, "label "+v1.LabelNodeExcludeBalancers, node.Labels[v1.LabelNodeExcludeBalancers], "")
	taint := v1.Taint{Key: providerKey, Value: "process", Effect: v1.TaintEffectNoSchedule}
	expect.Equal(t, "tainted", slices.Contains(node.Spec.Taints, taint), true)
	expect.Equal(t, "has its address", slices.Contains(node.Status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: "127.0.0.1"}), true)
	expect.Equal(t, "has a port", node.Status.DaemonEndpoints.KubeletEndpoint.Port > 0, true)
	expect.Equal(t, "has room for pods", node.Status.Allocatable.Pods().Value() > 0, true)
	expect.Equal(t, "Ready", harness.NodeCondition(node, v1.NodeReady).Status, v1.ConditionTrue)
}

func patchNode(n *harness.Node, patch string, subresource ...string) {
	n.T.Helper()
	_, err := n.Admin.CoreV1().Nodes().Patch(n.T.Context(), n.Name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	expect.NoError(n.T, err)
}

func ownedBy(node *v1.Node) func(*coordinationv1.Lease) bool {
	return func(lease *coordinationv1.Lease) bool {
		return len(lease.OwnerReferences) == 1 && lease.OwnerReferences[0].UID == node.UID
	}
}

func TestNodeIsCompleteAndTaintedFromItsFirstWrite(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	node := n.AwaitNode("exist", func(*v1.Node) bool { return true })
	expectComplete(n, n.NodeHistory.Of(node.UID)[0])

	memory, err := mem.VirtualMemory()
	expect.NoError(t, err)
	expect.Equal(t, "CPUs", node.Status.Capacity.Cpu().Value(), int64(runtime.NumCPU()))
	expect.Equal(t, "memory", node.Status.Capacity.Memory().Value(), int64(memory.Total))
	for _, kind := range []v1.NodeConditionType{v1.NodeMemoryPressure, v1.NodeDiskPressure, v1.NodePIDPressure} {
		expect.Equal(t, "has "+string(kind), harness.NodeCondition(node, kind).Status != "", true)
	}
	server, err := n.Admin.Discovery().ServerVersion()
	expect.NoError(t, err)
	kubelet, err := utilversion.ParseSemantic(node.Status.NodeInfo.KubeletVersion)
	expect.NoError(t, err)
	if kubelet.GreaterThan(utilversion.MustParseSemantic(server.GitVersion)) {
		t.Errorf("kubeletVersion %s is newer than the API server's %s", kubelet, server.GitVersion)
	}
}

func TestNodeTakesItsSettings(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_NODE_LABELS=team=a,rack=7", "VKUBELET_ZONE=z1", "VKUBELET_REGION=r1",
		"VKUBELET_INSTANCE_TYPE=big", "VKUBELET_PROVIDER_ID=lab://1", "VKUBELET_DISABLE_TAINT=true",
		"VKUBELET_CPU=3", "VKUBELET_MEMORY=5Gi", "VKUBELET_PODS=9", "VKUBELET_EXTENDED_RESOURCES=example.com/gpu=2")
	node := n.Object()
	for key, want := range map[string]string{
		"team": "a", "rack": "7", v1.LabelTopologyZone: "z1", v1.LabelTopologyRegion: "r1", v1.LabelInstanceTypeStable: "big",
	} {
		expect.Equal(t, "label "+key, node.Labels[key], want)
	}
	for name, want := range map[v1.ResourceName]string{"cpu": "3", "memory": "5Gi", "pods": "9", "example.com/gpu": "2"} {
		expect.Equal(t, "capacity of "+string(name), node.Status.Capacity[name], resource.MustParse(want))
	}
	expect.Equal(t, "provider ID", node.Spec.ProviderID, "lab://1")
	expect.Equal(t, "tainted", slices.ContainsFunc(node.Spec.Taints, func(taint v1.Taint) bool { return taint.Key == providerKey }), false)
}

func TestNodeThatCarriesNoTrafficIsKeptOutOfLoadBalancers(t *testing.T) {
	t.Parallel()
	const key = v1.LabelNodeExcludeBalancers
	n := harness.StartNode(t, "VKUBELET_PROVIDER=mock")
	first := n.AwaitNode("exist", func(*v1.Node) bool { return true })
	expect.Equal(t, "the label in the first write", n.NodeHistory.Of(first.UID)[0].Labels[key], "true")

	// A Node that lacks the label, as an earlier release's does, gains it through a node's own credentials.
	n.Stop()
	patchNode(n, `{"metadata": {"labels": {"`+key+`": null}}}`)
	n.Start()
	awaitTrue(t, "the label to come back", func() bool { return n.Object().Labels[key] == "true" })

	n.Stop()
	n.Env = append(n.Env, "VKUBELET_NODE_LABELS="+key+"=false")
	n.Start()
	n.AwaitNode("take the operator's value", func(node *v1.Node) bool { return node.Labels[key] == "false" })
}

func TestNodeRenewsItsLeaseAndRecreatesIt(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	first := n.AwaitLease("belong to the Node", ownedBy(n.Object()))
	n.AwaitLease("be renewed", func(lease *coordinationv1.Lease) bool { return first.Spec.RenewTime.Before(lease.Spec.RenewTime) })
	expect.NoError(t, n.Admin.CoordinationV1().Leases(v1.NamespaceNodeLease).Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	n.AwaitLease("come back", func(lease *coordinationv1.Lease) bool { return lease.UID != first.UID })
}

func TestNodeWithoutALeaseHeartbeatsThroughItsStatus(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t, "VKUBELET_NODE_LEASE=false")
	first := harness.NodeCondition(n.Object(), v1.NodeReady).LastHeartbeatTime.Add(5 * time.Second)
	n.AwaitNode("heartbeat", func(node *v1.Node) bool {
		return harness.NodeCondition(node, v1.NodeReady).LastHeartbeatTime.After(first)
	})
	leases, err := n.Admin.CoordinationV1().Leases(v1.NamespaceNodeLease).List(t.Context(), metav1.ListOptions{FieldSelector: "metadata.name=" + n.Name})
	expect.NoError(t, err)
	expect.Equal(t, "leases", len(leases.Items), 0)
}

func TestPitfallExistingNodeAndLeaseAreAdopted(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	before := n.Object()
	lease := n.AwaitLease("exist", ownedBy(before))
	n.Kill()
	n.Env = append(n.Env, "VKUBELET_NODE_LABELS=added=later", "VKUBELET_TAINT_VALUE=changed")
	n.Start()
	after := n.AwaitNode("get the new label", func(node *v1.Node) bool { return node.Labels["added"] == "later" })
	expect.Equal(t, "UID", after.UID, before.UID)
	n.AwaitLease("be renewed", func(now *coordinationv1.Lease) bool {
		return now.UID == lease.UID && lease.Spec.RenewTime.Before(now.Spec.RenewTime)
	})
	// A node may not change its own taints.
	n.AwaitLog("kubectl taint")
}

// This is also what a cloud's node controller does to a node that it does not know.
func TestPitfallDeletedNodeIsRegisteredAgain(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod, before := n.Run(n.Pod("survivor", harness.Idle)), n.Object()
	expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
	after := n.AwaitNode("come back", func(node *v1.Node) bool { return node.UID != before.UID })
	expectComplete(n, n.NodeHistory.Of(after.UID)[0])
	n.AwaitLease("belong to the new Node", ownedBy(after))
	expect.Equal(t, "the container", harness.StatusOf(n.Get(pod), "main").State, harness.StatusOf(pod, "main").State)
}

func TestPitfallRealKubeletsNodeIsNeverTakenOver(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t, "VKUBELET_STARTUP_TIMEOUT=20s")
	before, err := n.Admin.CoreV1().Nodes().Create(t.Context(), &v1.Node{
		ObjectMeta: harness.Named(n.Name),
		Status: v1.NodeStatus{
			NodeInfo:   v1.NodeSystemInfo{KubeletVersion: "v1.34.3", ContainerRuntimeVersion: "containerd://2.1.4"},
			Conditions: []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue, LastHeartbeatTime: metav1.Now()}},
		},
	}, metav1.CreateOptions{})
	expect.NoError(t, err)
	pod := n.Create(n.Pod("not-ours", "note ran yes"))

	n.RefusesToStart(1, n.Name, "VKUBELET_NODE_NAME")
	expect.Equal(t, "node info", n.Object().Status.NodeInfo, before.Status.NodeInfo)
	expect.Equal(t, "the other kubelet's pod", n.Get(pod).Status, pod.Status)
	expect.Equal(t, "its pod ran here", exists(n.Scratch("ran")), false)
	n.DeleteWithin(pod, 0)
}

func TestPitfallLiveAgentsNodeIsNeverTakenOver(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	pod, before := n.Run(n.Pod("once", "note starts $$; "+harness.Idle)), n.Object()

	twin := harness.NewNode(t, "VKUBELET_NODE_NAME="+n.Name, "VKUBELET_STARTUP_TIMEOUT=45s")
	twin.ActAs(controlplane.Node(n.Name))
	// As in a cloned machine, it even has the first one's identity.
	expect.NoError(t, os.MkdirAll(twin.StateDir(), 0o700))
	for _, name := range []string{"format", "agent.json"} {
		expect.NoError(t, os.Link(filepath.Join(n.StateDir(), name), filepath.Join(twin.StateDir(), name)))
	}
	twin.RefusesToStart(1, n.Name, "VKUBELET_NODE_NAME")
	expect.Equal(t, "endpoint", n.Object().Status.DaemonEndpoints, before.Status.DaemonEndpoints)
	expect.Equal(t, "starts", len(n.Notes("starts", 1)), 1)
	expect.Equal(t, "the pod", n.Get(pod).Status, pod.Status)
}

func TestExistingNodeIsTaintedBeforeItIsReadyWhereAllowed(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	n.ActAs(controlplane.Admin())
	bare, err := n.Admin.CoreV1().Nodes().Create(t.Context(), &v1.Node{ObjectMeta: harness.Named(n.Name)}, metav1.CreateOptions{})
	expect.NoError(t, err)
	n.Start()
	isReady := func(node *v1.Node) bool { return harness.NodeCondition(node, v1.NodeReady).Status == v1.ConditionTrue }
	n.AwaitNode("be Ready", isReady)
	versions := n.NodeHistory.Of(bare.UID)
	taints := versions[slices.IndexFunc(versions, isReady)].Spec.Taints
	expect.Equal(t, "tainted", slices.ContainsFunc(taints, func(taint v1.Taint) bool { return taint.Key == providerKey }), true)
}

func TestCordonIsAnEvent(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.Kubectl("cordon", n.Name)
	expect.Eventually(t, "the event", func(ctx context.Context) error {
		selector := "reason=NodeNotSchedulable,involvedObject.name=" + n.Name
		events, err := n.Admin.CoreV1().Events("").List(ctx, metav1.ListOptions{FieldSelector: selector})
		if err == nil && len(events.Items) == 0 {
			return errors.New("there is none")
		}
		return err
	})
}

func TestPitfallOthersNodeFieldsAreKept(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	n.Kubectl("taint", "node", n.Name, "example.com/theirs=yes:PreferNoSchedule")
	patchNode(n, `{"metadata": {"labels": {"theirs": "yes"}, "annotations": {"theirs": "yes"}}, "spec": {"unschedulable": true}}`)
	patchNode(n, `{"status": {"conditions": [{"type": "Theirs", "status": "True"}], "capacity": {"example.com/theirs": "4"}}}`, "status")
	// A restart with new settings makes the agent write both halves of the Node.
	n.Stop()
	n.Env = append(n.Env, "VKUBELET_NODE_LABELS=ours=yes", "VKUBELET_PODS=33")
	n.Start()

	node := n.AwaitNode("be rewritten", func(node *v1.Node) bool {
		return node.Labels["ours"] == "yes" && node.Status.Capacity.Pods().Value() == 33
	})
	expect.Equal(t, "label", node.Labels["theirs"], "yes")
	expect.Equal(t, "annotation", node.Annotations["theirs"], "yes")
	expect.Equal(t, "cordoned", node.Spec.Unschedulable, true)
	expect.Equal(t, "taint", slices.ContainsFunc(node.Spec.Taints, func(taint v1.Taint) bool { return taint.Key == "example.com/theirs" }), true)
	expect.Equal(t, "condition", harness.NodeCondition(node, "Theirs").Status, v1.ConditionTrue)
	_, kept := node.Status.Capacity["example.com/theirs"]
	expect.Equal(t, "extended resource", kept, true)
}

func TestNodeServesOnlyItsNamespace(t *testing.T) {
	t.Parallel()
	n := harness.NewNode(t)
	n.Env = append(n.Env, "VKUBELET_NAMESPACE="+n.Name)
	n.Start()
	n.CreateNamespace(n.Name + "-other")
	others := n.Admin.CoreV1().Pods(n.Name + "-other")
	_, err := others.Create(t.Context(), n.Pod("outside", "note outside yes; "+harness.Idle), metav1.CreateOptions{})
	expect.NoError(t, err)
	n.Output(n.Pod("inside", "true"))

	outside, err := others.Get(t.Context(), "outside", metav1.GetOptions{})
	expect.NoError(t, err)
	expect.Equal(t, "containers of the other namespace's pod", len(outside.Status.ContainerStatuses), 0)
	expect.Equal(t, "it ran", exists(n.Scratch("outside")), false)
	expect.NoError(t, others.Delete(t.Context(), "outside", *metav1.NewDeleteOptions(0)))
}
