//go:build linux

package cgroup

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

const mi = 1 << 20

// list parses "cpu=1 memory=1Gi".
func list(text string) v1.ResourceList {
	l := v1.ResourceList{}
	for pair := range strings.FieldsSeq(text) {
		name, value, _ := strings.Cut(pair, "=")
		l[v1.ResourceName(name)] = resource.MustParse(value)
	}
	return l
}

func needs(requests, limits string) v1.ResourceRequirements {
	return v1.ResourceRequirements{Requests: list(requests), Limits: list(limits)}
}

func exactly(text string) v1.ResourceRequirements { return needs(text, text) }

// newPod names the containers a, b and so on.
func newPod(uid types.UID, containers ...v1.ResourceRequirements) *v1.Pod {
	pod := &v1.Pod{}
	pod.UID = uid
	for i, resources := range containers {
		pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: string(rune('a' + i)), Resources: resources})
	}
	return pod
}

func with(pod *v1.Pod, edit func(*v1.PodSpec)) *v1.Pod {
	edit(&pod.Spec)
	return pod
}

func sidecar(resources v1.ResourceRequirements) v1.Container {
	return v1.Container{Name: "sidecar", Resources: resources, RestartPolicy: new(v1.ContainerRestartPolicyAlways)}
}

func TestPodLimits(t *testing.T) {
	small, none := exactly("cpu=250m memory=64Mi"), needs("", "")
	for name, test := range map[string]struct {
		pod   *v1.Pod
		class v1.PodQOSClass
		want  limits
	}{
		"nothing asked": {newPod("p", none), v1.PodQOSBestEffort, limits{2, unlimited, unlimited, 100}},
		"only storage":  {newPod("p", exactly("ephemeral-storage=1Gi")), v1.PodQOSBestEffort, limits{2, unlimited, unlimited, 100}},
		"two exact":     {newPod("p", small, small), v1.PodQOSGuaranteed, limits{512, 50_000, 128 * mi, 100}},
		"one open":      {newPod("p", small, none), v1.PodQOSBurstable, limits{256, unlimited, unlimited, 100}},
		"memory alone":  {newPod("p", exactly("memory=1Gi")), v1.PodQOSBurstable, limits{2, unlimited, 1024 * mi, 100}},
		"tiny CPU":      {newPod("p", exactly("cpu=1m")), v1.PodQOSBurstable, limits{2, 1000, unlimited, 100}},
		"vast CPU":      {newPod("p", exactly("cpu=1T")), v1.PodQOSBurstable, limits{maxShares, unlimited, unlimited, 100}},
		"open init container": {
			with(newPod("p", small), func(s *v1.PodSpec) { s.InitContainers = []v1.Container{{}} }),
			v1.PodQOSBurstable, limits{256, unlimited, unlimited, 100},
		},
		"large init container after a sidecar": {
			with(newPod("p", small), func(s *v1.PodSpec) {
				s.InitContainers = []v1.Container{sidecar(small), {Resources: exactly("cpu=100m memory=512Mi")}}
			}),
			v1.PodQOSGuaranteed, limits{512, 50_000, 576 * mi, 100},
		},
		"overhead": {
			with(newPod("p", small), func(s *v1.PodSpec) { s.Overhead = list("cpu=250m memory=1Mi") }),
			v1.PodQOSGuaranteed, limits{512, 50_000, 65 * mi, 100},
		},
		"pod level": {
			with(newPod("p", none, small), func(s *v1.PodSpec) { s.Resources = new(exactly("cpu=1 memory=100Mi")) }),
			v1.PodQOSGuaranteed, limits{1024, 100_000, 100 * mi, 100},
		},
		"shared processes": {
			with(newPod("p", small), func(s *v1.PodSpec) { s.ShareProcessNamespace = new(true) }),
			v1.PodQOSGuaranteed, limits{256, 25_000, 80 * mi, 108},
		},
		"shared processes and no limit": {
			with(newPod("p", none), func(s *v1.PodSpec) { s.ShareProcessNamespace = new(true) }),
			v1.PodQOSBestEffort, limits{2, unlimited, unlimited, 108},
		},
	} {
		if class, got := podspec.QOSClass(test.pod), podLimits(test.pod, 100); class != test.class || got != test.want {
			t.Errorf("%s: got %s %+v, want %s %+v", name, class, got, test.class, test.want)
		}
	}
}

func TestContainersInheritPodLevelLimits(t *testing.T) {
	pod := with(newPod("p", needs("", "memory=10Mi")), func(s *v1.PodSpec) { s.Resources = new(exactly("cpu=2 memory=100Mi")) })
	if got, want := containerLimits(pod, &pod.Spec.Containers[0]), (limits{2048, 200_000, 10 * mi, unlimited}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestWeightsSurviveAdoption(t *testing.T) {
	for weight := int64(1); weight <= 10_000; weight++ {
		if got := weightOf(sharesOfWeight(weight)); got != weight {
			t.Fatalf("weight %d comes back as %d", weight, got)
		}
	}
}

func TestOOMScore(t *testing.T) {
	asks := func(memory string) v1.ResourceRequirements { return needs("memory="+memory, "") }
	for name, test := range map[string]struct {
		pod  *v1.Pod
		want int
	}{
		"best effort":   {newPod("p", needs("", "")), 1000},
		"guaranteed":    {newPod("p", exactly("cpu=1 memory=1Mi")), -997},
		"a tenth":       {newPod("p", asks("100Mi")), 900},
		"next to none":  {newPod("p", asks("1")), 999},
		"more than all": {newPod("p", asks("1Ei")), 3},
		"node critical": {with(newPod("p", needs("", "")), func(s *v1.PodSpec) { s.PriorityClassName = "system-node-critical" }), -997},
		"sidecar": {
			with(newPod("p", asks("300Mi"), asks("200Mi")), func(s *v1.PodSpec) { s.InitContainers = []v1.Container{sidecar(asks("1Mi"))} }), 800,
		},
		"pod level": {with(newPod("p", asks("100Mi"), needs("", "")), func(s *v1.PodSpec) { s.Resources = new(asks("500Mi")) }), 700},
	} {
		if got := oomScore(test.pod, &slices.Concat(test.pod.Spec.InitContainers, test.pod.Spec.Containers)[0], 1000*mi); got != test.want {
			t.Errorf("%s: got %d, want %d", name, got, test.want)
		}
	}
}
