package balancer

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
)

func TestServicesSettle(t *testing.T) {
	const both = "Published 10.0.0.1 10.0.0.2"
	// Each case starts with the hosts a, which has two families, and b.
	for name, tc := range map[string]struct {
		arrange func(*testing.T, *cluster)
		want    []string
	}{
		"the Service's families": {func(_ *testing.T, c *cluster) {
			c.service("dual", 80).Spec.IPFamilies = []v1.IPFamily{v1.IPv6Protocol, v1.IPv4Protocol}
			c.service("four", 81)
			c.service("six", 81).Spec.IPFamilies = []v1.IPFamily{v1.IPv6Protocol}
		}, []string{"dual Published 10.0.0.1 fd00::1 10.0.0.2", "four " + both, "six Published fd00::1"}},
		"no node that is excluded, not Ready or remote, and no address twice": {func(_ *testing.T, c *cluster) {
			c.host("c", "10.0.0.3").Labels[v1.LabelNodeExcludeBalancers] = ""
			setReady(c.host("d", "10.0.0.4"), false)
			c.remote("e")
			c.host("f", "10.0.0.1")
			c.service("web", 80)
		}, []string{"web " + both}},
		"Local takes ready pods, and else those that drain": {func(_ *testing.T, c *cluster) {
			rolling, ending, starting := local(c.service("rolling", 80)), local(c.service("ending", 81)), local(c.service("starting", 82))
			c.pod(rolling, "a", "draining")
			c.pod(rolling, "b", "ready")
			c.pod(ending, "a", "draining")
			c.pod(ending, "b", "starting")
			c.pod(starting, "a", "starting")
			c.pod(starting, "b", "ready").AddressType = discoveryv1.AddressTypeIPv6
		}, []string{"rolling Published 10.0.0.2", "ending Published 10.0.0.1", "starting NoEndpoints"}},
		"the older has the port, and the loser holds up no third": {func(_ *testing.T, c *cluster) {
			c.service("z", 80)
			c.service("y", 80, 81)
			c.service("x", 81)
		}, []string{"z " + both, "y PortInUse (port 80/TCP is in use by Service ns/z)", "x " + both}},
		"a holder keeps its port while it has no address": {func(t *testing.T, c *cluster) {
			older, holder := c.service("older", 81), local(c.service("holder", 80))
			c.pod(holder, "a", "ready")
			c.settle(t)
			c.slices = nil
			c.settle(t)
			setPorts(older, 80)
		}, []string{"older PortInUse (port 80/TCP is in use by Service ns/holder)", "holder NoEndpoints"}},
		"loadBalancerIP": {func(_ *testing.T, c *cluster) {
			for i, address := range []string{"10.0.0.1", "10.0.0.2", "10.0.0.2", "10.0.0.3", "nonsense"} {
				c.service(fmt.Sprint("s", i), 80).Spec.LoadBalancerIP = address
			}
		}, []string{"s0 Published 10.0.0.1", "s1 Published 10.0.0.2", "s2 PortInUse (port 80/TCP is in use by Service ns/s1)", "s3 UnknownAddress", "s4 UnknownAddress"}},
		"nodes of one namespace each": {func(_ *testing.T, c *cluster) {
			c.nodes[0].Labels, c.nodes[1].Labels = NodeLabels(false, "one"), NodeLabels(false, "two")
			for _, namespace := range []string{"one", "two", "three"} {
				c.service(namespace, 80).Namespace = namespace
			}
		}, []string{"one Published 10.0.0.1", "two Published 10.0.0.2", "three NoNodes"}},
		"the machines' own ports": {func(_ *testing.T, c *cluster) {
			api := c.pod(&v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "kubernetes"}}, "", "ready")
			api.Endpoints[0].Addresses, api.Ports = []string{"10.0.0.1"}, []discoveryv1.EndpointPort{{Port: new(int32(6443))}}
			c.service("git", 80, 22)
			c.service("web", 80)
			c.service("api", 6443)
			c.service("kubelet", 10251)
		}, []string{
			"git PortInUse (port 22/TCP is kept for SSH)", "web " + both,
			"api AddressLeftOut 10.0.0.2 (port 6443/TCP of 10.0.0.1 is kept for the API server; it holds 6443/TCP)",
			"kubelet PortInUse (port 10251/TCP of 10.0.0.1 is kept for the kubelet API)",
		}},
		"IPVS mode refuses new Services for good, and spares the others": {func(t *testing.T, c *cluster) {
			c.service("old", 80)
			c.settle(t)
			c.ipvs = true
			c.service("new", 81)
			c.settle(t)
			c.ipvs = false
			c.service("later", 81)
		}, []string{"old " + both, "new IPVSMode", "later " + both}},
		"the ports of other Services": {func(_ *testing.T, c *cluster) {
			other := c.service("other", 443)
			other.Spec.LoadBalancerClass, other.Spec.Ports[0].NodePort, other.Spec.ExternalIPs = nil, 30443, []string{"10.0.0.2"}
			other.Status.LoadBalancer.Ingress = []v1.LoadBalancerIngress{{IP: "10.0.0.1"}}
			c.service("tls", 443)
			c.service("high", 30443)
			c.service("own", 30080).Spec.Ports[0].NodePort = 30080
		}, []string{
			"other 10.0.0.1", "tls PortInUse (port 443/TCP of 10.0.0.1 is kept for Service ns/other)",
			"high PortInUse (port 30443/TCP is kept for Service ns/other, as a node port)", "own " + both,
		}},
		"a cluster node claims what runs on it and on no host": {func(_ *testing.T, c *cluster) {
			c.remote("r1")
			c.remote("r2")
			c.pod(c.service("far", 80), "r2", "starting")
			mixed := c.service("mixed", 80)
			c.pod(mixed, "r1", "ready")
			c.pod(mixed, "a", "ready")
			c.service("asked", 81).Annotations = map[string]string{ClaimAnnotation: "r1"}
			c.service("misled", 81).Annotations = map[string]string{ClaimAnnotation: "nobody"}
		}, []string{"far Mirroring r2", "mixed " + both, "asked Mirroring r1", "misled " + both}},
		"a claim outlasts its pods and its node": {func(t *testing.T, c *cluster) {
			c.remote("r")
			web := c.service("web", 80)
			c.pod(web, "r", "ready")
			c.settle(t)
			c.nodes, c.slices = c.nodes[:2], nil
			c.pod(web, "a", "ready")
		}, []string{"web Mirroring r"}},
		"a lone cluster node waits for no pod, but takes none of a kubelet's": {func(_ *testing.T, c *cluster) {
			c.nodes = nil
			c.remote("r")
			c.service("new", 80)
			c.pod(c.service("near", 80), "kubelet", "ready")
		}, []string{"new Mirroring r", "near NoEndpoints"}},
		"two cluster nodes wait for a pod": {func(_ *testing.T, c *cluster) {
			c.nodes = nil
			c.remote("r1")
			c.remote("r2")
			c.service("new", 80)
		}, []string{"new NoEndpoints"}},
		"a Service that is ending lets go, and another class keeps its address": {func(t *testing.T, c *cluster) {
			held, changed := c.service("held", 80), c.service("changed", 81)
			c.service("next", 80)
			c.settle(t)
			held.DeletionTimestamp = new(metav1.Now())
			changed.Spec.LoadBalancerClass, changed.Status.LoadBalancer.Ingress = nil, []v1.LoadBalancerIngress{{IP: "192.0.2.1"}}
		}, []string{"held", "changed 192.0.2.1", "next " + both}},
	} {
		t.Run(name, func(t *testing.T) {
			c := &cluster{}
			c.host("a", "10.0.0.1", "fd00::1")
			c.host("b", "10.0.0.2")
			tc.arrange(t, c)
			c.settle(t)
			equal(t, "the Services", tc.want, mapped(c.services, summary))
		})
	}
}

func TestOneNodeWritesUnlessNoneIsReady(t *testing.T) {
	c := &cluster{}
	c.host("c", "10.0.0.3")
	c.remote("b")
	c.host("a", "10.0.0.1").Labels = NodeLabels(false, "elsewhere")
	key := keyOf(c.service("web", 80))
	writers := func() []string {
		return slices.DeleteFunc([]string{"a", "b", "c"}, func(node string) bool {
			_, due := c.view().plan().dueFrom(node, map[string]string{"a": "elsewhere"}[node])[key]
			return !due
		})
	}
	equal(t, "with all Ready", []string{"c"}, writers())
	setReady(c.nodes[0], false)
	equal(t, "without the host", []string{"b"}, writers())
	setReady(c.nodes[1], false)
	equal(t, "with none Ready", []string{"b", "c"}, writers())
	c.settle(t)
	equal(t, "with nothing to change", nil, writers())
}

func TestOnlyTheBackendsWordChangesAMirrorsAddress(t *testing.T) {
	service := withClaim((&cluster{}).service("web", 80), "r")
	service.Status.LoadBalancer.Ingress = []v1.LoadBalancerIngress{{IP: "192.0.2.1"}}
	moved := &v1.LoadBalancerStatus{Ingress: []v1.LoadBalancerIngress{{IP: "192.0.2.2"}}}
	for _, tc := range []struct {
		remote *v1.LoadBalancerStatus
		err    error
		want   string
	}{
		{nil, provider.ErrUnreachable, ""},
		{&v1.LoadBalancerStatus{}, provider.ErrAgain, ""},
		{nil, errors.New("forbidden"), "web RemoteError r 192.0.2.1"},
		{moved, errors.New("invalid"), "web RemoteError r 192.0.2.2"},
		{moved, nil, "web Mirrored r 192.0.2.2"},
		{&v1.LoadBalancerStatus{}, nil, "web Mirroring r"},
	} {
		var got string
		if o, known := mirrorStatus(service, tc.remote, tc.err); known {
			got = summary(withStatus(service, o))
		}
		equal(t, fmt.Sprint(tc.remote, tc.err), tc.want, got)
	}
}

func TestPatchNamesTheVersionThatItWasMadeFor(t *testing.T) {
	service := (&cluster{}).service("web", 80)
	service.ResourceVersion = "7"
	patch, err := conditionalPatch(service, withClaim(service, "r"))
	if err != nil || !strings.Contains(string(patch), `"resourceVersion":"7"`) || strings.Contains(string(patch), `"spec"`) {
		t.Errorf("got %s, %v", patch, err)
	}
}

func TestPlanLeavesOutTheServicesOfOthers(t *testing.T) {
	c := &cluster{}
	c.remote("r")
	c.service("classless", 80).Spec.LoadBalancerClass = nil
	foreign := c.service("foreign", 80)
	foreign.Spec.LoadBalancerClass, foreign.Annotations = new("example.com/other"), map[string]string{ClaimAnnotation: "r"}
	ours := c.service("ours", 80)
	equal(t, "the plan", []types.NamespacedName{keyOf(ours)}, slices.Collect(maps.Keys(c.view().plan())))
}
