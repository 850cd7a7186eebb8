package admission

import (
	"errors"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/provider"
)

// resources parses "cpu=1 memory=2Gi".
func resources(text string) v1.ResourceList {
	list := v1.ResourceList{}
	for field := range strings.FieldsSeq(text) {
		name, amount, _ := strings.Cut(field, "=")
		list[v1.ResourceName(name)] = resource.MustParse(amount)
	}
	return list
}

func container(requests string, ports ...v1.ContainerPort) v1.Container {
	return v1.Container{Name: "c", Resources: v1.ResourceRequirements{Requests: resources(requests)}, Ports: ports}
}

func sidecar(requests string, ports ...v1.ContainerPort) v1.Container {
	c := container(requests, ports...)
	c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	return c
}

func podOf(spec v1.PodSpec) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uuid.NewUUID()}, Spec: spec}
}

func asking(requests string, ports ...v1.ContainerPort) v1.PodSpec {
	return v1.PodSpec{Containers: []v1.Container{container(requests, ports...)}}
}

func reasonOf(err error) string {
	if rejection, ok := errors.AsType[*provider.Rejection](err); ok {
		return rejection.Reason
	}
	if err != nil {
		return err.Error()
	}
	return ""
}

func TestFit(t *testing.T) {
	allocatable := resources("pods=2 cpu=2 memory=1Gi ephemeral-storage=1Gi example.com/gpu=1")
	resident := asking("cpu=1 example.com/gpu=1", v1.ContainerPort{HostPort: 80}, v1.ContainerPort{HostPort: 81, HostIP: "10.0.0.1"})
	main := []v1.Container{container("cpu=600m")}
	for _, c := range []struct {
		name string
		spec v1.PodSpec
		want string
	}{
		{"exactly the rest", asking("cpu=1 memory=1Gi"), ""},
		{"cpu before memory", asking("cpu=1001m memory=2Gi"), "OutOfcpu"},
		{"cpu that overflows", asking("cpu=9E"), "OutOfcpu"},
		{"memory", asking("memory=2Gi"), "OutOfmemory"},
		{"storage", asking("ephemeral-storage=2Gi"), "OutOfephemeral-storage"},
		{"huge pages", asking("hugepages-2Mi=2Mi"), "OutOfhugepages-2Mi"},
		{"extended", asking("example.com/gpu=1"), "OutOfexample.com/gpu"},
		{"extended, of the cluster", asking("example.com/licence=1"), ""},
		{"init runs alone", v1.PodSpec{InitContainers: main, Containers: main}, ""},
		{"sidecar adds", v1.PodSpec{InitContainers: []v1.Container{sidecar("cpu=600m")}, Containers: main}, "OutOfcpu"},
		{"overhead adds", v1.PodSpec{Overhead: resources("cpu=600m"), Containers: main}, "OutOfcpu"},
		{"pod level", v1.PodSpec{Resources: &v1.ResourceRequirements{Requests: resources("cpu=2")}, Containers: main}, "OutOfcpu"},
		{"same port", asking("", v1.ContainerPort{HostPort: 80, HostIP: "10.0.0.2"}), "NodePorts"},
		{"other protocol", asking("", v1.ContainerPort{HostPort: 80, Protocol: v1.ProtocolUDP}), ""},
		{"other address", asking("", v1.ContainerPort{HostPort: 81, HostIP: "10.0.0.2"}), ""},
		{"every address", asking("", v1.ContainerPort{HostPort: 81}), "NodePorts"},
		{"sidecar's port", v1.PodSpec{InitContainers: []v1.Container{sidecar("", v1.ContainerPort{HostPort: 80})}}, "NodePorts"},
	} {
		t.Run(c.name, func(t *testing.T) {
			ledger := NewLedger()
			ledger.Reserve(podOf(resident))
			if got := reasonOf(ledger.Admit(podOf(c.spec), allocatable)); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestSharesComeBack(t *testing.T) {
	ledger, allocatable := NewLedger(), resources("pods=1")
	spec := asking("", v1.ContainerPort{HostPort: 80})
	first, second := podOf(spec), podOf(spec)
	ledger.Reserve(first)
	ledger.Reserve(first)
	const full = "Node didn't have enough resource: pods, requested: 1, used: 1, capacity: 1"
	if err := ledger.Admit(second, allocatable); reasonOf(err) != "OutOfpods" || err.Error() != full {
		t.Errorf("on a full node: got %v", err)
	}
	ledger.MarkLeaving(first.UID)
	if err := ledger.Admit(second, allocatable); !errors.Is(err, ErrNotYet) {
		t.Errorf("beside a leaving pod: got %v", err)
	}
	ledger.Release(first.UID)
	if err := ledger.Admit(second, allocatable); err != nil {
		t.Errorf("on an empty node: got %v", err)
	}
	if err := ledger.Admit(first, allocatable); reasonOf(err) != "OutOfpods" {
		t.Errorf("on a node that is full again: got %v", err)
	}
}

type noHostPID struct{}

func (noHostPID) Check(pod *v1.Pod) error {
	if pod.Spec.HostPID {
		return &provider.Rejection{Reason: "Unsupported", Message: "spec.hostPID"}
	}
	return nil
}

func TestCheck(t *testing.T) {
	for _, c := range []struct {
		name string
		pod  v1.Pod
		want string
	}{
		{"this OS", v1.Pod{Spec: v1.PodSpec{OS: &v1.PodOS{Name: v1.Linux}}}, ""},
		{"other OS", v1.Pod{Spec: v1.PodSpec{OS: &v1.PodOS{Name: v1.Windows}}}, "PodOSNotSupported"},
		{"other OS label", v1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{v1.LabelOSStable: "windows"}}}, "PodOSSelectorNodeLabelDoesNotMatch"},
		{"provider", v1.Pod{Spec: v1.PodSpec{HostPID: true}}, "Unsupported"},
	} {
		if got := reasonOf(Check(&c.pod, "linux", noHostPID{})); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestPlace(t *testing.T) {
	node := &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "n", Labels: map[string]string{"zone": "a"}},
		Spec:       v1.NodeSpec{Taints: []v1.Taint{{Key: "soft", Effect: v1.TaintEffectNoSchedule}, {Key: "hard", Effect: v1.TaintEffectNoExecute}}},
	}
	tolerant := []v1.Toleration{{Key: "hard", Operator: v1.TolerationOpExists}}
	elsewhere := &v1.Affinity{NodeAffinity: &v1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &v1.NodeSelector{
		NodeSelectorTerms: []v1.NodeSelectorTerm{{MatchFields: []v1.NodeSelectorRequirement{
			{Key: "metadata.name", Operator: v1.NodeSelectorOpIn, Values: []string{"other"}},
		}}},
	}}}
	for _, c := range []struct {
		name string
		spec v1.PodSpec
		want string
	}{
		{"NoSchedule is the scheduler's", v1.PodSpec{Tolerations: tolerant, NodeSelector: map[string]string{"zone": "a"}}, ""},
		{"NoExecute", v1.PodSpec{}, "TaintToleration"},
		{"selector", v1.PodSpec{Tolerations: tolerant, NodeSelector: map[string]string{"zone": "b"}}, "NodeAffinity"},
		{"affinity", v1.PodSpec{Tolerations: tolerant, Affinity: elsewhere}, "NodeAffinity"},
	} {
		if got := reasonOf(CheckPlacement(podOf(c.spec), node)); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}
