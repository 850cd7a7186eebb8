package admission

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
)

func virtualNode() VirtualNode {
	return VirtualNode{
		Taint: v1.Taint{Key: "example.com/ci", Value: "mac", Effect: v1.TaintEffectNoSchedule},
		Node: &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "mac-1", Labels: map[string]string{
			"type": "virtual-kubelet", "virtual-kubelet.io/provider": "process", v1.LabelHostname: "mac-1", v1.LabelOSStable: "linux", "pool": "a",
		}}},
	}
}

func specOf(t *testing.T, text string) (spec v1.PodSpec) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte(text), &spec); err != nil {
		t.Fatal(err)
	}
	return spec
}

func requiring(terms string) string {
	return "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [" + terms + "]}}}"
}

func TestWhatNamesThisKindOfNode(t *testing.T) {
	label := func(expressions string) string { return requiring("{matchExpressions: [" + expressions + "]}") }
	preferring := func(expression string) string {
		return "affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {matchExpressions: [" + expression + "]}}]}}"
	}
	for want, templates := range map[bool][]string{
		true: {
			"tolerations: [{key: example.com/ci, operator: Exists}]",
			"tolerations: [{key: example.com/ci, value: mac, effect: NoExecute}]",
			"tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}]",
			"tolerations: [{key: virtual-kubelet.io/provider, value: process}]",
			"nodeSelector: {type: virtual-kubelet}",
			"nodeSelector: {virtual-kubelet.io/provider: process}",
			"nodeSelector: {kubernetes.io/hostname: mac-1}",
			"nodeName: mac-1",
			label("{key: type, operator: In, values: [real, virtual-kubelet]}"),
			label("{key: virtual-kubelet.io/provider, operator: Exists}"),
			label("{key: kubernetes.io/hostname, operator: In, values: [mac-1, mac-2]}"),
			requiring("{matchFields: [{key: metadata.name, operator: In, values: [mac-1]}]}"),
			preferring("{key: virtual-kubelet.io/provider, operator: In, values: [process]}"),
		},
		false: {
			"tolerations: [{operator: Exists}, {key: CriticalAddonsOnly, operator: Exists}]",
			"tolerations: [{key: example.com/ci, value: windows}]",
			"tolerations: [{key: virtual-kubelet.io/provider, value: azure}]",
			"nodeSelector: {kubernetes.io/os: linux, pool: a}",
			label("{key: virtual-kubelet.io/provider, operator: NotIn, values: [mock]}"),
			label("{key: type, operator: Exists}, {key: kubernetes.io/hostname, operator: Exists}, {key: fargate, operator: DoesNotExist}"),
			label("{key: type, operator: In, values: [virtual-kubelet]}, {key: pool, operator: In, values: [b]}"),
			requiring("{matchFields: [{key: metadata.name, operator: NotIn, values: [mac-2]}]}"),
			requiring("{matchFields: [{key: metadata.name, operator: In, values: [mac-2]}]}"),
			preferring("{key: type, operator: NotIn, values: [virtual-kubelet]}"),
		},
	} {
		for _, text := range templates {
			if spec := specOf(t, text); virtualNode().NamedByTemplate(&spec) != want {
				t.Errorf("%s: want %t", text, want)
			}
		}
	}
}

func TestWhichPodsCameByABlanketToleration(t *testing.T) {
	// The controller gives this to every pod.
	bound := "nodeName: mac-1\n" + requiring("{matchFields: [{key: metadata.name, operator: In, values: [mac-1]}]}") + "\n"
	for _, c := range []struct {
		owner, spec string
		want        bool
	}{
		{"DaemonSet", "tolerations: [{operator: Exists}]", true},
		{"DaemonSet", "tolerations: [{operator: Exists, effect: NoSchedule}]", true},
		{"DaemonSet", "tolerations: [{operator: Exists}, {key: example.com/ci, operator: Exists}]", false},
		{"DaemonSet", "tolerations: [{operator: Exists}]\nnodeSelector: {type: virtual-kubelet}", false},
		{"DaemonSet", "tolerations: [{key: node.kubernetes.io/not-ready, operator: Exists}]", false},
		{"ReplicaSet", "tolerations: [{operator: Exists}]", false},
	} {
		pod := &v1.Pod{Spec: specOf(t, bound+c.spec)}
		pod.OwnerReferences = []metav1.OwnerReference{{Kind: c.owner, Controller: new(true)}}
		if virtualNode().CameByBlanketToleration(pod) != c.want {
			t.Errorf("a %s's pod with %s: want %t", c.owner, c.spec, c.want)
		}
	}
}
