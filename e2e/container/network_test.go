package container

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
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

func TestPodsFollowTheirNodeToANewRange(t *testing.T) {
	n := newBridgeNode(t)
	n.Start()
	pod, address := n.laden()
	onHost := n.pod(idle)
	onHost.Spec.HostNetwork = true
	pod, onHost = n.Run(pod), n.Run(onHost)
	n.exec(pod, "echo kept >/memory/file")

	for _, agentRuns := range []bool{true, false} {
		old := n.Object().Spec.PodCIDR
		if !agentRuns {
			n.Kill()
		}
		n.Kubectl("delete", "node", n.Name)
		if !agentRuns {
			n.Start()
		}
		lost := pod.Status.PodIP
		pod = n.Await(pod, "be Ready at a new address", func(next *v1.Pod) bool {
			return harness.Ready(next) && next.Status.PodIP != lost && harness.StatusOf(next, "main").RestartCount > harness.StatusOf(pod, "main").RestartCount
		})
		if cidr := n.Object().Spec.PodCIDR; cidr == old || !netip.MustParsePrefix(cidr).Contains(netip.MustParseAddr(pod.Status.PodIP)) {
			t.Fatalf("the Node went from %s to %s, and the pod has %s", old, cidr, pod.Status.PodIP)
		}
		awaitAnswer(t, pod.Status.PodIP, pod)
		awaitAnswer(t, address, pod)
		expect.Contains(t, "its files", n.exec(pod, "cat /memory/file /etc/hosts"), "kept", pod.Status.PodIP)
		expect.Equal(t, "its first process's network", n.exec(pod, "cat /proc/1/net/route"), n.exec(pod, "cat /proc/self/net/route"))
		if i := slices.IndexFunc(n.Traces(), func(trace string) bool { return strings.Contains(trace, strings.TrimSuffix(old, "0/24")) }); i >= 0 {
			t.Errorf("the old range is left: %s", n.Traces()[i])
		}
	}
	expect.Equal(t, "the pod on the host's network", n.Get(onHost).Status.ContainerStatuses, onHost.Status.ContainerStatuses)
}

func TestADamagedNetworkRecordCostsItsPodAnEvent(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Start()
	pod := n.Run(n.pod(idle))
	n.Kill()
	expect.NoError(t, os.WriteFile(fmt.Sprintf("%s/network/attachments/%s.json", n.StateDir(), pod.UID), []byte("{"), 0o600))
	n.Start()
	n.prints(n.pod("echo unharmed"), "unharmed")
	n.remove(pod)
	n.Events.Await(t, "an event that tells of the damage", func(v harness.Version[*v1.Event]) bool {
		return v.Object.InvolvedObject.UID == pod.UID && strings.Contains(v.Object.Message, "network record was damaged")
	})
	expect.Equal(t, "its address is taken", exists(n.path("addresses/"+n.Name+"/"+pod.Status.PodIP)), false)
}
