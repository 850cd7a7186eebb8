package container

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
)

func hosts(t *testing.T, n node) {
	pod := n.pod("hostname; cat /etc/hostname /etc/hosts")
	pod.Spec.Hostname, pod.Spec.Subdomain = "web", "shop"
	pod.Spec.HostAliases = []v1.HostAlias{{IP: "198.51.100.9", Hostnames: []string{"one.test", "two.test"}}}
	expect.Contains(t, "output", n.Output(pod), "web\nweb\n# Kubernetes-managed hosts file", "127.0.0.1\tlocalhost\n",
		fmt.Sprintf("%s\tweb.shop.%s.svc.%s\tweb\n", n.Get(pod).Status.PodIP, n.Name, clusterDomain), "198.51.100.9\tone.test\ttwo.test\n")
}

func dns(t *testing.T, n node) {
	cluster := fmt.Sprintf("nameserver %s\noptions ndots:5\nsearch %s.svc.%[3]s svc.%[3]s %[3]s host.test\n", clusterDNS, n.Name, clusterDomain)
	const host = "nameserver 198.51.100.53\nsearch host.test\n"
	for _, c := range []struct {
		policy      v1.DNSPolicy
		hostNetwork bool
		config      *v1.PodDNSConfig
		want        string
	}{
		{v1.DNSClusterFirst, false, nil, cluster},
		{v1.DNSClusterFirst, true, nil, host},
		{v1.DNSClusterFirstWithHostNet, true, nil, cluster},
		{v1.DNSDefault, false, nil, host},
		{v1.DNSNone, false, &v1.PodDNSConfig{
			Nameservers: []string{"198.51.100.54"}, Searches: []string{"own.test"}, Options: []v1.PodDNSConfigOption{{Name: "edns0"}},
		}, "nameserver 198.51.100.54\noptions edns0\nsearch own.test\n"},
	} {
		pod := n.pod("grep '^[a-z]' /etc/resolv.conf | sort")
		pod.Spec.DNSPolicy, pod.Spec.HostNetwork, pod.Spec.DNSConfig = c.policy, c.hostNetwork, c.config
		expect.Equal(t, fmt.Sprintf("%s, host network %t", c.policy, c.hostNetwork), n.Output(pod), c.want)
	}
}

func podNetwork(t *testing.T, n node) {
	server := n.Run(n.pod(serve))
	ip := server.Status.PodIP
	subnet := n.Object().Spec.PodCIDR
	if exists(n.path("net.d")) {
		subnet = n.subnet() + "0/24"
	}
	if !netip.MustParsePrefix(subnet).Contains(netip.MustParseAddr(ip)) {
		t.Errorf("the pod's address %s is outside %s", ip, subnet)
	}
	awaitAnswer(t, ip, server)
	expect.Equal(t, "over its loopback", n.exec(server, "wget -qO- http://127.0.0.1"), server.Name)
	apiServer := strings.Replace(harness.Suite.Cluster.Address, ":", " ", 1)
	n.prints(n.pod("wget -qO- http://"+ip+"; nc "+apiServer+" </dev/null && echo reached the node"), server.Name, "reached the node")
}

// publish gives a server pod a host port that no other node's pod has.
func (n node) publish(pod *v1.Pod) (address string) {
	port := 20000 + int32(netip.MustParseAddr(n.subnet() + "0").As4()[2])
	harness.MainOf(pod).Ports = []v1.ContainerPort{{ContainerPort: 80, HostPort: port}}
	return fmt.Sprint(machine.IP, ":", port)
}

// The second pod answers only if the first one's rule is gone.
func hostPort(t *testing.T, n node) {
	for range 2 {
		pod := n.pod(serve)
		address := n.publish(pod)
		pod = n.Run(pod)
		awaitAnswer(t, address, pod)
		n.remove(pod)
	}
}

func TestNodeIsNotReadyUntilANetworkIsInstalled(t *testing.T) {
	t.Parallel()
	n := newUnwiredNode(t)
	n.Launch()
	expect.Contains(t, "the Ready condition", n.awaitCondition(v1.NodeReady, v1.ConditionFalse).Message, "VKUBELET_POD_NETWORK=bridge")

	waiting := n.Create(n.pod(serve))
	n.AwaitEvent(waiting, "NetworkNotReady")
	addOn := n.pod(idle)
	addOn.Spec.HostNetwork = true
	expect.Equal(t, "the address of a host-network pod", n.Run(addOn).Status.PodIP, machine.IP)
	expect.Equal(t, "phase", n.Get(waiting).Status.Phase, v1.PodPending)

	n.installNetwork()
	n.awaitCondition(v1.NodeReady, v1.ConditionTrue)
	awaitAnswer(t, n.Await(waiting, "be Ready", harness.Ready).Status.PodIP, waiting)
}
