package balancer

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

const homeServiceText = `
metadata:
  namespace: shop
  name: web
  annotations:
    networking.gke.io/load-balancer-type: Internal
    external-dns.alpha.kubernetes.io/hostname: shop.example.com
    virtual-kubelet.io/load-balancer-node: burst
spec:
  type: LoadBalancer
  loadBalancerClass: virtual-kubelet.io/vkubelet
  selector: {app: web}
  clusterIP: 10.96.0.9
  externalIPs: [192.0.2.9]
  ipFamilies: [IPv4]
  healthCheckNodePort: 30001
  externalTrafficPolicy: Local
  sessionAffinity: ClientIP
  loadBalancerSourceRanges: [192.0.2.0/24]
  ports: [{name: web, port: 80, protocol: TCP, targetPort: http, nodePort: 30080}]`

func TestMirrorOfAServiceHasNothingOfTheHomeCluster(t *testing.T) {
	o, home := remoteapi.Owner{Cluster: "home", Node: "burst"}, parse[*v1.Service](t, homeServiceText)
	remote := remoteService(o, home, nil, "")
	equal(t, parse[v1.ServiceSpec](t, `
type: LoadBalancer
selector: {app: web, virtual-kubelet.io/home-cluster: home, virtual-kubelet.io/home-node: burst}
externalTrafficPolicy: Local
sessionAffinity: ClientIP
loadBalancerSourceRanges: [192.0.2.0/24]
ports: [{name: web, port: 80, protocol: TCP, targetPort: http}]`), remote.Spec)
	equal(t, map[string]string{
		remoteapi.NodeKey: "burst", remoteapi.NamespaceKey: "shop", remoteapi.NameKey: "web",
		"networking.gke.io/load-balancer-type": "Internal", remoteapi.AppliedKey: "networking.gke.io/load-balancer-type",
	}, remote.Annotations)
	key, ours := homeService(o, remote)
	equal(t, true, ours && key == types.NamespacedName{Namespace: "shop", Name: "web"})
}

func TestMirrorOfAServiceKeepsWhatTheRemoteClusterAdded(t *testing.T) {
	o, home := remoteapi.Owner{Cluster: "home", Node: "burst"}, parse[*v1.Service](t, homeServiceText)
	current := remoteService(o, home, nil, "example.com/first")
	current.Annotations["cloud.google.com/neg"], current.Finalizers = "{}", []string{"example.com/hold"}
	current.Spec.ClusterIP, current.Spec.Ports[0].NodePort, current.Spec.HealthCheckNodePort = "10.0.0.9", 31080, 31001
	equal(t, current, remoteService(o, home, current, "example.com/second"))
}

func TestAnyServiceNameMakesAValidOne(t *testing.T) {
	for _, name := range []string{"a", "1st", strings.Repeat("x", 63)} {
		equal(t, nil, validation.IsDNS1035Label(serviceName(name)))
	}
}

func TestSelectorThatNoRemotePodCanMatchIsRefused(t *testing.T) {
	for want, selector := range map[string]map[string]string{"is empty": nil, remoteapi.NodeKey: {remoteapi.NodeKey: "another"}} {
		if err := checkSelector(&v1.Service{Spec: v1.ServiceSpec{Selector: selector}}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want an error with %q", selector, err, want)
		}
	}
}

func equal[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func parse[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}
