package services

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	v1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"
)

func equal[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// decode lays each piece of YAML over those before it.
func decode[Object any](t *testing.T, pieces ...string) *Object {
	t.Helper()
	var object Object
	for _, piece := range pieces {
		must(t, yaml.UnmarshalStrict([]byte("{"+piece+"}"), &object))
	}
	return &object
}

// Changes to newPod.
const (
	notReady    = `status: {conditions: [{type: Ready, status: "False"}]}`
	terminating = `metadata: {deletionTimestamp: "2026-01-01T00:00:00Z"}`
	mirrored    = `metadata: {annotations: {kubernetes.io/config.mirror: ""}}`
	succeeded   = `status: {phase: Succeeded}`
	atHome      = `spec: {nodeName: home}, status: {podIP: 10.1.0.9, podIPs: [{ip: 10.1.0.9}]}`
)

// newPod is offloaded and ready.
func newPod(t *testing.T, name string, changes ...string) *v1.Pod {
	p := decode[v1.Pod](t, append([]string{`
		metadata: {namespace: shop, labels: {app: web}},
		spec: {nodeName: far, containers: [{ports: [{name: http, containerPort: 8080, protocol: TCP}]}]},
		status: {phase: Running, conditions: [{type: Ready, status: "True"}]}`}, changes...)...)
	p.Name, p.UID = name, types.UID("uid-"+name)
	return p
}

func newService(t *testing.T, name string, changes ...string) *v1.Service {
	s := decode[v1.Service](t, append([]string{`
		metadata: {namespace: shop},
		spec: {selector: {app: web}, clusterIPs: [10.96.0.5], ports: [{port: 80, targetPort: http, protocol: TCP}]}`}, changes...)...)
	s.Name, s.UID = name, types.UID("uid-"+name)
	return s
}

func newPolicy(t *testing.T, spec string) *networkingv1.NetworkPolicy {
	return decode[networkingv1.NetworkPolicy](t, "metadata: {name: fence, namespace: shop}, spec: {"+spec+"}")
}

func gatewayNamespace(t *testing.T) *v1.Namespace {
	return decode[v1.Namespace](t, `metadata: {name: gate, uid: uid-gate, labels: {kubernetes.io/metadata.name: gate}}`)
}

func gatewayPod(ips ...string) Pod {
	p := Pod{Namespace: "gate", Name: "gateway-0", Node: "home"}
	for _, ip := range ips {
		p.IPs = append(p.IPs, netip.MustParseAddr(ip))
	}
	return p
}

func testNodeState(node string) NodeState {
	return NodeState{Member: node != "home", Linked: node != "away", DialsPods: node != "mute"}
}

func reasonsOf(warnings []warning) (reasons []reason) {
	for _, w := range warnings {
		reasons = append(reasons, w.reason)
	}
	return reasons
}

func TestLabelSetSelectsAsAMapDoes(t *testing.T) {
	for _, set := range []labels.Set{nil, {"a": ""}, {"a": "1", "ab": "2"}, {"x/a": "1", "b": "a"}} {
		for _, text := range []string{"a", "!a", "a=", "a=1", "a!=1", "ab in (2)", "x/a=1,b=a"} {
			selector, err := labels.Parse(text)
			must(t, err)
			equal(t, text+" on "+set.String(), selector.Matches(set), selector.Matches(newLabelSet(set)))
		}
	}
}

func TestReadinessOfAnOrdinaryPodIsNoChange(t *testing.T) {
	equal(t, "the same at home", true, trimPod(newPod(t, "a", atHome)).same(trimPod(newPod(t, "a", atHome, notReady, terminating))))
	equal(t, "the same when offloaded", false, trimPod(newPod(t, "a")).same(trimPod(newPod(t, "a", notReady))))
}
