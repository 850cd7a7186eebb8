package cluster

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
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
	o, home := owner{cluster: "home", node: "burst"}, parse[*v1.Service](t, homeServiceText)
	remote := o.remoteService(home, nil, "")
	equal(t, parse[v1.ServiceSpec](t, `
type: LoadBalancer
selector: {app: web, virtual-kubelet.io/home-cluster: home, virtual-kubelet.io/home-node: burst}
externalTrafficPolicy: Local
sessionAffinity: ClientIP
loadBalancerSourceRanges: [192.0.2.0/24]
ports: [{name: web, port: 80, protocol: TCP, targetPort: http}]`), remote.Spec)
	equal(t, map[string]string{
		nodeKey: "burst", namespaceKey: "shop", nameKey: "web",
		"networking.gke.io/load-balancer-type": "Internal", appliedKey: "networking.gke.io/load-balancer-type",
	}, remote.Annotations)
	key, ours := o.homeService(remote)
	equal(t, true, ours && key == types.NamespacedName{Namespace: "shop", Name: "web"})
}

func TestMirrorOfAServiceKeepsWhatTheRemoteClusterAdded(t *testing.T) {
	o, home := owner{cluster: "home", node: "burst"}, parse[*v1.Service](t, homeServiceText)
	current := o.remoteService(home, nil, "example.com/first")
	current.Annotations["cloud.google.com/neg"], current.Finalizers = "{}", []string{"example.com/hold"}
	current.Spec.ClusterIP, current.Spec.Ports[0].NodePort, current.Spec.HealthCheckNodePort = "10.0.0.9", 31080, 31001
	equal(t, current, o.remoteService(home, current, "example.com/second"))
}

func TestAnyServiceNameMakesAValidOne(t *testing.T) {
	for _, name := range []string{"a", "1st", strings.Repeat("x", 63)} {
		equal(t, nil, validation.IsDNS1035Label(serviceName(name)))
	}
}

func TestSelectorThatNoRemotePodCanMatchIsRefused(t *testing.T) {
	for want, selector := range map[string]map[string]string{"is empty": nil, nodeKey: {nodeKey: "another"}} {
		if err := checkSelector(&v1.Service{Spec: v1.ServiceSpec{Selector: selector}}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want an error with %q", selector, err, want)
		}
	}
}
