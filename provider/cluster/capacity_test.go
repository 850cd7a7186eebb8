package cluster

import (
	"fmt"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func testNode(t *testing.T, name, arch, ready, spec string) *remoteNode {
	t.Helper()
	return trimNode(parse[*v1.Node](t, fmt.Sprintf(`
metadata: {name: %s, labels: {kubernetes.io/os: linux, kubernetes.io/arch: %s}}
spec: {%s}
status:
  conditions: [{type: Ready, status: "%s"}]
  allocatable: {cpu: 4, memory: 8Gi, pods: 10, example.com/gpu: 2, attachable-volumes-aws-ebs: 25}`, name, arch, spec, ready)))
}

func TestCapacityIsWhatIsFreePlusOurOwn(t *testing.T) {
	on := func(node string, ours bool, requests string) *scheduledPod {
		pod := homePod(t, "{nodeName: "+node+", containers: [{resources: {requests: {"+requests+"}}}]}")
		if ours {
			pod.Labels = testOwner().Labels()
		}
		return trimScheduledPod(testOwner(), pod)
	}
	good, cordoned := testNode(t, "a", "amd64", "True", ""), testNode(t, "b", "amd64", "True", "unschedulable: true")
	for name, c := range map[string]struct {
		nodes []*remoteNode
		pods  []*scheduledPod
		want  string
	}{
		"others take, and we do not": {
			[]*remoteNode{good}, []*scheduledPod{on("a", false, "cpu: 500m, example.com/gpu: 1"), on("a", true, "cpu: 1, memory: 1Gi, example.com/gpu: 1")},
			"{cpu: 3500m, memory: 8Gi, pods: 9, example.com/gpu: 1}",
		},
		"an overfull node takes nothing from another": {
			[]*remoteNode{good, testNode(t, "gpu", "amd64", "True", "taints: [{key: example.com/gpu, effect: NoSchedule}]")}, []*scheduledPod{on("a", false, "cpu: 9")},
			"{cpu: 4, memory: 16Gi, pods: 19, example.com/gpu: 4}",
		},
		"our pod on a cordoned node still counts": {
			[]*remoteNode{cordoned}, []*scheduledPod{on("b", true, "cpu: 1"), on("b", false, "cpu: 1")}, "{cpu: 1, memory: 0, pods: 1}",
		},
		"no node is usable": {
			[]*remoteNode{
				cordoned, testNode(t, "c", "amd64", "Unknown", ""), testNode(t, "d", "arm64", "True", ""),
				testNode(t, "e", "amd64", "True", "taints: [{key: node-role.kubernetes.io/control-plane, effect: NoSchedule}]"),
			}, nil, "{cpu: 0, memory: 0, pods: 0}",
		},
	} {
		t.Run(name, func(t *testing.T) {
			equal(t, parse[v1.ResourceList](t, c.want), capacityOf(platform{"linux", "amd64"}, c.nodes, c.pods))
		})
	}
}

func TestThePlatformIsTheCommonestAndThenStays(t *testing.T) {
	nodes := []*remoteNode{testNode(t, "a", "arm64", "True", ""), testNode(t, "b", "arm64", "True", ""), testNode(t, "c", "amd64", "True", "")}
	equal(t, "arm64", commonPlatform(platform{}, nodes).arch)
	equal(t, "amd64", commonPlatform(platform{"linux", "amd64"}, nodes).arch)
	equal(t, "arm64", commonPlatform(platform{"linux", "amd64"}, nodes[:2]).arch)
	equal(t, "amd64", commonPlatform(platform{"linux", "amd64"}, nil).arch)
}
