package gatewaysite

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/stock"
)

const (
	// PodCIDR is that of the first Node of each cluster.
	PodCIDR = "10.244.0.0/24"
	// ClusterDNS is the address of the Service kube-dns in each cluster.
	ClusterDNS = "10.96.0.10"

	// dnsPort is not 53, which would make CoreDNS the name server of the hosts around it.
	dnsPort = 1053
)

const corefile = `.:%d {
	bind %s
	errors
	kubernetes cluster.local in-addr.arpa {
		kubeconfig %s local
	}
}
`

// clusterHost is the one host of a cluster, which runs all that its pods need.
type clusterHost struct {
	site                 *Site
	cluster              *controlplane.ControlPlane
	name, ip, netns, dir string
	stock                bool
}

// start returns once pods can be scheduled to the host's Node.
func (h clusterHost) start(ctx context.Context) error {
	if err := os.MkdirAll(h.dir, 0o711); err != nil {
		return err
	}
	// Made here, so that both clusters give out the same pod addresses.
	_, err := h.cluster.Client.CoreV1().Nodes().Create(ctx, &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: h.name}, Spec: v1.NodeSpec{PodCIDR: PodCIDR},
	}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	if err := h.startCoreDNS(ctx); err != nil {
		return err
	}
	node, err := h.startNode(ctx)
	if err != nil {
		return err
	}
	if err := node.Await(ctx, func(ctx context.Context) error { return stock.CheckSchedulable(ctx, h.cluster.Client, h.name) }); err != nil {
		return err
	}
	return h.startKubeProxy(ctx)
}

func (h clusterHost) startNode(ctx context.Context) (*child.Process, error) {
	pair, err := h.cluster.ServerCA.Issue(controlplane.Node(h.name), h.ip)
	if err != nil {
		return nil, err
	}
	cert, key := h.path("tls.crt"), h.path("tls.key")
	if err := errors.Join(os.WriteFile(cert, pair.Cert, 0o600), os.WriteFile(key, pair.Key, 0o600)); err != nil {
		return nil, err
	}
	if h.stock {
		return stock.Node{
			Programs: h.site.programs.stock, Name: h.name, Dir: h.dir, Runtime: "crun", Launch: stock.LogTo(h.dir),
			PauseImage: Busybox, PodCIDR: PodCIDR, PlainRegistry: RegistryAddress,
			KubeletFlags: []string{"--cluster-dns=" + ClusterDNS, "--cluster-domain=cluster.local", "--tls-cert-file=" + cert, "--tls-private-key-file=" + key},
		}.Start(ctx, h.cluster)
	}
	a := agent.Agent{
		Binary: h.site.binary, Name: h.name, Dir: h.dir, Netns: h.netns, FirstUID: agent.RandomFirstUID(),
		Env: append(ContainerEnv(h.dir),
			"VKUBELET_NODE_IP="+h.ip, "VKUBELET_DISABLE_TAINT=true", "VKUBELET_MAX_RESTART_BACKOFF=1s",
			"APISERVER_CERT_LOCATION="+cert, "APISERVER_KEY_LOCATION="+key),
	}
	if err := h.writeKubeconfig(a.Kubeconfig(), controlplane.Node(h.name)); err != nil {
		return nil, err
	}
	return a.Start()
}

// ContainerEnv makes an agent one of the site's container nodes. Its pods' logs go in dir,
// since a kubelet removes those in the usual place that it does not know.
func ContainerEnv(dir string) []string {
	return append(machine.AgentEnv(),
		"VKUBELET_PLAIN_HTTP_REGISTRIES="+RegistryAddress, "VKUBELET_CLUSTER_DNS="+ClusterDNS, "VKUBELET_POD_LOG_DIR="+filepath.Join(dir, "pods"))
}

func (h clusterHost) startKubeProxy(ctx context.Context) error {
	kubeconfig := h.path("kube-proxy.kubeconfig")
	if err := h.writeKubeconfig(kubeconfig, controlplane.User{Name: "system:kube-proxy"}); err != nil {
		return err
	}
	proxy, err := child.Start(child.CommandIn(h.netns, h.site.programs.kubeProxy, stock.KubeProxyFlags(h.cluster, kubeconfig, h.name)...), h.path("kube-proxy.log"))
	if err != nil {
		return err
	}
	return proxy.Await(ctx, func(context.Context) error {
		return run(child.CommandIn(h.netns, "sh", "-c", "iptables -t nat -S KUBE-SERVICES | grep -q "+ClusterDNS))
	})
}

// startCoreDNS runs it on the host, behind the usual Service.
func (h clusterHost) startCoreDNS(ctx context.Context) error {
	const name = "kube-dns"
	kubeconfig, config := h.path("coredns.kubeconfig"), h.path("Corefile")
	if err := errors.Join(
		h.writeKubeconfig(kubeconfig, controlplane.Admin()),
		os.WriteFile(config, fmt.Appendf(nil, corefile, dnsPort, h.ip, kubeconfig), 0o600),
	); err != nil {
		return err
	}
	service := &v1.Service{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.ServiceSpec{ClusterIP: ClusterDNS}}
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: name, Labels: map[string]string{discoveryv1.LabelServiceName: name}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{h.ip}}},
	}
	for portName, protocol := range map[string]v1.Protocol{"dns": v1.ProtocolUDP, "dns-tcp": v1.ProtocolTCP} {
		service.Spec.Ports = append(service.Spec.Ports, v1.ServicePort{Name: portName, Protocol: protocol, Port: 53})
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &portName, Protocol: &protocol, Port: new(int32(dnsPort))})
	}
	if _, err := h.cluster.Client.CoreV1().Services(metav1.NamespaceSystem).Create(ctx, service, metav1.CreateOptions{}); err != nil {
		return err
	}
	if _, err := h.cluster.Client.DiscoveryV1().EndpointSlices(metav1.NamespaceSystem).Create(ctx, slice, metav1.CreateOptions{}); err != nil {
		return err
	}
	_, err := child.Start(child.CommandIn(h.netns, h.site.programs.coreDNS, "-conf", config), h.path("coredns.log"))
	return err
}

func (h clusterHost) writeKubeconfig(path string, user controlplane.User) error {
	config, err := h.cluster.Config(user)
	if err != nil {
		return err
	}
	return controlplane.WriteKubeconfig(path, config)
}

func (h clusterHost) path(name string) string { return filepath.Join(h.dir, name) }
