package inputs

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

func TestClusterDNSIsFoundByItsLabelInKubeSystemOnly(t *testing.T) {
	labelled := func(namespace, name, ip string, port int32) runtime.Object {
		return &v1.Service{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: map[string]string{"k8s-app": "kube-dns"}},
			Spec:       v1.ServiceSpec{ClusterIP: ip, ClusterIPs: []string{ip}, Ports: []v1.ServicePort{{Port: port}}},
		}
	}
	services := []runtime.Object{
		labelled("default", "kube-dns", "10.96.0.1", 53),
		labelled("kube-system", "a-headless", v1.ClusterIPNone, 53),
		labelled("kube-system", "a-metrics", "10.96.0.2", 9153),
		labelled("kube-system", "coredns", "10.96.0.3", 53),
		labelled("kube-system", "upstream", "10.96.0.4", 53),
		labelled("kube-system", "kube-dns", "10.96.0.5", 53),
	}
	for count, want := range map[int][]string{3: nil, 5: {"10.96.0.3"}, 6: {"10.96.0.5"}} {
		inCluster(t, services[:count], func(t *testing.T, c *cluster) { equal(t, want, c.For(testPod("web")).ClusterDNS()) })
	}
}
