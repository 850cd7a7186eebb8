package node

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/vkubelet/vkubelet/provider"
)

func at(seconds int64) time.Time { return time.Unix(1_000_000+seconds, 0) }

func quantities(pairs ...string) v1.ResourceList {
	list := v1.ResourceList{}
	for i := 0; i < len(pairs); i += 2 {
		list[v1.ResourceName(pairs[i])] = resource.MustParse(pairs[i+1])
	}
	return list
}

func sample() description {
	return description{
		Settings: Settings{
			Name: "edge", AgentID: "me", Provider: "mock", ProviderID: "mock://edge",
			IP: netip.MustParseAddr("10.0.0.1"), ServerVersion: version.MustParseSemantic("v1.31.2-eks-1+x"),
			Labels:   map[string]string{"rack": "a", "node-role.kubernetes.io/edge": "", v1.LabelTopologyZone: "z"},
			Capacity: quantities("cpu", "2", "example.com/gpu", "1"),
			Taint:    v1.Taint{Key: "k", Value: "v", Effect: v1.TaintEffectNoSchedule},
		},
		info: provider.NodeInfo{
			OS: "linux", Architecture: "arm64",
			Capacity: quantities("cpu", "8", "memory", "4Gi", "pods", "110"),
			Reserved: quantities("cpu", "3", "memory", "1Gi"),
		},
		port: 1234,
	}
}

func same[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func statuses(node *v1.Node) map[v1.NodeConditionType]v1.ConditionStatus {
	all := map[v1.NodeConditionType]v1.ConditionStatus{}
	for _, c := range node.Status.Conditions {
		all[c.Type] = c.Status
	}
	return all
}

func TestNewNodeIsComplete(t *testing.T) {
	d := sample()
	node := d.compose(nil, at(0))
	same(t, "spec", v1.NodeSpec{ProviderID: "mock://edge", Taints: []v1.Taint{d.Taint}}, node.Spec)
	same(t, "labels", map[string]string{
		"type": "virtual-kubelet", "virtual-kubelet.io/provider": "mock", "kubernetes.io/hostname": "edge",
		"kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64", "beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "arm64",
		"rack": "a", "topology.kubernetes.io/zone": "z",
	}, node.Labels)
	same(t, "capacity", quantities("cpu", "2", "memory", "4Gi", "pods", "110", "example.com/gpu", "1"), node.Status.Capacity)
	same(t, "allocatable", quantities("cpu", "0", "memory", "3Gi", "pods", "110", "example.com/gpu", "1"), node.Status.Allocatable)
	same(t, "addresses", []v1.NodeAddress{{Type: "InternalIP", Address: "10.0.0.1"}, {Type: "Hostname", Address: "edge"}}, node.Status.Addresses)
	same(t, "port", 1234, node.Status.DaemonEndpoints.KubeletEndpoint.Port)
	same(t, "version", "v1.31.2-eks-1+vkubelet", node.Status.NodeInfo.KubeletVersion)
	same(t, "conditions", map[v1.NodeConditionType]v1.ConditionStatus{
		"Ready": "True", "MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False",
	}, statuses(node))

	if again := d.compose(node, at(60)); !equality.Semantic.DeepEqual(node, again) {
		t.Errorf("a sound Node would be written again:\n%s", cmp.Diff(node, again))
	}
}

func TestContainerNodeHasATypeLabelOnlyFromTheOperator(t *testing.T) {
	d := sample()
	earlier := d.compose(nil, at(0))
	d.Provider = "container"
	same(t, "a new Node", "", d.compose(nil, at(0)).Labels["type"])
	node := d.compose(earlier, at(0))
	same(t, "a Node that an agent had labelled", "", node.Labels["type"])
	node.Labels["type"] = "virtual-kubelet"
	same(t, "labelled with kubectl", "virtual-kubelet", d.compose(node, at(0)).Labels["type"])
	d.Labels["type"] = "virtual-kubelet"
	same(t, "labelled by the setting", "virtual-kubelet", d.compose(earlier, at(0)).Labels["type"])
}

func TestOnlyOwnFieldsChange(t *testing.T) {
	server := sample().compose(nil, at(0))
	server.Labels["theirs"], server.Annotations["theirs"] = "1", "1"
	server.Spec = v1.NodeSpec{Unschedulable: true, Taints: []v1.Taint{{Key: "theirs"}}}
	server.Status.Capacity["theirs.io/dongle"] = resource.MustParse("4")
	server.Status.Conditions = append(server.Status.Conditions, v1.NodeCondition{Type: v1.NodeNetworkUnavailable, Status: "True"})
	findCondition(server, v1.NodeReady).Status = v1.ConditionUnknown

	d := sample()
	d.Labels, d.Capacity = nil, nil
	node := d.compose(server, at(60))
	same(t, "spec", server.Spec, node.Spec)
	same(t, "their metadata", "11", node.Labels["theirs"]+node.Annotations["theirs"])
	same(t, "labels no longer configured", "", node.Labels["rack"]+node.Labels[v1.LabelTopologyZone])
	same(t, "allocatable", quantities("cpu", "5", "memory", "3Gi", "pods", "110", "theirs.io/dongle", "4"), node.Status.Allocatable)
	same(t, "their condition", v1.ConditionTrue, statuses(node)[v1.NodeNetworkUnavailable])
	same(t, "Ready", v1.ConditionTrue, statuses(node)[v1.NodeReady])
	same(t, "Ready's transition", at(60), findCondition(node, v1.NodeReady).LastTransitionTime.Time)
	same(t, "an unchanged condition's transition", at(0), findCondition(node, v1.NodeDiskPressure).LastTransitionTime.Time)
}

func TestProviderProblemsBecomeConditions(t *testing.T) {
	problem := &provider.Problem{Reason: "Why", Message: "because"}
	d := sample()
	d.info.Unreachable, d.info.DiskPressure = problem, problem
	node := d.compose(nil, at(0))
	same(t, "during an outage", map[v1.NodeConditionType]v1.ConditionStatus{
		"Ready": "True", "MemoryPressure": "False", "DiskPressure": "True", "PIDPressure": "False", "NetworkUnavailable": "True",
	}, statuses(node))

	d = sample()
	d.info.NotReady = problem
	node = d.compose(node, at(1))
	same(t, "after it", map[v1.NodeConditionType]v1.ConditionStatus{
		"Ready": "False", "MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False", "NetworkUnavailable": "False",
	}, statuses(node))
	same(t, "message", "because", findCondition(node, v1.NodeReady).Message)
}

func TestHolder(t *testing.T) {
	d := sample()
	for want, change := range map[Holder]func(*v1.Node){
		ThisAgent:    func(*v1.Node) {},
		Nobody:       func(n *v1.Node) { *n = v1.Node{} },
		OtherAgent:   func(n *v1.Node) { n.Annotations[agentAnnotation] = "you" },
		RealKubelet:  func(n *v1.Node) { n.Status.NodeInfo.KubeletVersion = "v1.34.3" },
		OtherVirtual: func(n *v1.Node) { n.Annotations, n.Status.NodeInfo.KubeletVersion = nil, "v1.15.2-vk" },
	} {
		node := d.compose(nil, at(0))
		change(node)
		same(t, "holder", want, d.HolderOf(node))
	}
}

func TestHeartbeatIsJudgedByTheLocalClock(t *testing.T) {
	for _, skew := range []int64{-3600, 3600} {
		var watch heartbeatWatch
		beat := heartbeat{lease: at(skew), status: at(skew), validFor: leaseDuration}
		for _, elapsed := range []int64{0, 39, 40} {
			left, err := watch.timeLeft(beat, at(elapsed))
			if want := time.Duration(40-elapsed) * time.Second; left != want || err != nil {
				t.Errorf("skew %d, after %d s: %v, %v; want %v", skew, elapsed, left, err, want)
			}
		}
		beat.lease = at(skew + 10)
		if _, err := watch.timeLeft(beat, at(41)); !errors.Is(err, errAlive) {
			t.Errorf("skew %d: a renewed Lease gave %v", skew, err)
		}
	}
}

func TestTaintCommand(t *testing.T) {
	const prefix = "kubectl taint node edge --overwrite "
	ours := sample().Taint
	for _, tc := range []struct {
		untainted bool
		taint     v1.Taint
		want      string
	}{
		{false, ours, ""},
		{true, v1.Taint{Key: "theirs"}, ""},
		{false, v1.Taint{Key: "theirs"}, prefix + "k=v:NoSchedule"},
		{false, v1.Taint{Key: "k", Value: "old", Effect: "NoSchedule"}, prefix + "k=v:NoSchedule"},
		{false, v1.Taint{Key: "k", Value: "v", Effect: "NoExecute"}, prefix + "k:NoExecute- k=v:NoSchedule"},
		{true, ours, prefix + "k:NoSchedule-"},
	} {
		d := sample()
		d.Untainted = tc.untainted
		node := d.compose(nil, at(0))
		node.Spec.Taints = []v1.Taint{tc.taint}
		same(t, tc.taint.ToString(), tc.want, d.TaintCommand(node))
	}
}
