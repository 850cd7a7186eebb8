package node

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

func TestNodeAdvertisesTheGatewayAndKeepsItsHostsAddresses(t *testing.T) {
	const direct = "192.0.2.1 2001:db8::1 edge 10250"
	var node *v1.Node
	for _, step := range []struct {
		name      string
		key       gateway.Fingerprint
		keep      bool
		via, want string
	}{
		{"before the first port", "a", true, "", direct},
		{"with a port", "a", false, "10.96.0.9:11000", "10.96.0.9 192.0.2.1 2001:db8::1 11000"},
		{"after a restart", "b", true, "", "10.96.0.9 192.0.2.1 2001:db8::1 11000"},
		{"with the direct path", "b", false, "", direct},
		{"with the host's own address", "b", false, "192.0.2.1:11001", "192.0.2.1 2001:db8::1 11001"},
		{"with another address", "b", false, "[fd00::9]:11001", "fd00::9 192.0.2.1 2001:db8::1 11001"},
		{"turned off", "", false, "", direct},
	} {
		via, _ := netip.ParseAddrPort(step.via)
		node = description{port: 10250, gatewayEndpoint: via, Settings: Settings{
			Name: "edge", IP: netip.MustParseAddr("192.0.2.1"), SecondIP: netip.MustParseAddr("2001:db8::1"),
			ServerVersion: version.MustParseSemantic("1.34.0"), GatewayKey: step.key, KeepGatewayEndpoint: step.keep,
		}}.compose(node, time.Now())

		var got strings.Builder
		for _, address := range node.Status.Addresses {
			fmt.Fprint(&got, address.Address, " ")
		}
		fmt.Fprint(&got, node.Status.DaemonEndpoints.KubeletEndpoint.Port)
		if got.String() != step.want {
			t.Errorf("%s: the Node advertises %q, want %q", step.name, &got, step.want)
		}
		if ips, port := kube.HostIPs(node), kube.HostKubeletPort(node); !slices.Equal(ips, []string{"192.0.2.1", "2001:db8::1"}) || port != 10250 {
			t.Errorf("%s: the host has %v and the port %d", step.name, ips, port)
		}
		if node.Annotations[gateway.KeyAnnotation] != string(step.key) || gateway.EndpointOf(node).IsValid() == (step.want == direct) {
			t.Errorf("%s: the annotations are %v", step.name, node.Annotations)
		}
	}
}
