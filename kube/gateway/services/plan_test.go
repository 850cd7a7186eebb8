package services

import (
	"fmt"
	"strings"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/vkubelet/vkubelet/kube/gateway/policy"
)

func TestPlan(t *testing.T) {
	const (
		ready, down = "10.1.0.2 on home ready serving", "10.1.0.2 on home"
		publish     = `spec: {publishNotReadyAddresses: true}`
		dualStack   = `spec: {clusterIPs: [10.96.0.5, "fd00::5"]}`
		headless    = `spec: {clusterIPs: [None]}`
	)
	for name, test := range map[string]struct {
		service, pod, policy string
		ipv6, withdrawn      bool
		endpoints            []string
		reasons              []reason
	}{
		"ready":                  {endpoints: []string{ready}},
		"not ready":              {pod: notReady, endpoints: []string{down}},
		"terminating":            {pod: terminating, endpoints: []string{"10.1.0.2 on home serving"}},
		"published, not ready":   {service: publish, pod: notReady, endpoints: []string{"10.1.0.2 on home ready"}},
		"published, terminating": {service: publish, pod: terminating, endpoints: []string{ready}},
		"published, no link":     {service: publish, pod: `spec: {nodeName: away}`, endpoints: []string{down}},
		"withdrawn":              {withdrawn: true, endpoints: []string{down}},

		"pending":          {pod: `status: {phase: Pending}`},
		"ended":            {pod: succeeded},
		"routed":           {pod: `status: {podIP: 10.7.0.1}`},
		"mirror pod":       {pod: mirrored},
		"not on a member":  {pod: `spec: {nodeName: home}`},
		"other labels":     {pod: `metadata: {labels: {app: db}}`},
		"no selector":      {service: `spec: {selector: null}`},
		"headless at home": {service: headless, pod: atHome},

		"isolated":            {policy: `policyTypes: [Ingress], ingress: [{}]`, reasons: []reason{reasonIsolated}},
		"isolated for egress": {policy: `policyTypes: [Egress]`, endpoints: []string{ready}},
		"another is isolated": {policy: `policyTypes: [Ingress], podSelector: {matchLabels: {app: db}}`, endpoints: []string{ready}},
		"cannot dial":         {pod: `spec: {nodeName: mute}`, reasons: []reason{reasonCannotDial}},
		"headless":            {service: headless, reasons: []reason{reasonNoClusterIP}},
		"external name":       {service: `spec: {type: ExternalName, clusterIPs: null}`, reasons: []reason{reasonNoClusterIP}},
		"UDP":                 {service: `spec: {ports: [{protocol: UDP}]}`, reasons: []reason{reasonProtocol}},
		"TCP and SCTP":        {service: `spec: {ports: [{}, {port: 9, protocol: SCTP}]}`, endpoints: []string{ready}, reasons: []reason{reasonProtocol}},

		"both families":    {service: dualStack, ipv6: true, endpoints: []string{ready, "fd01::2 on home ready serving"}},
		"one of two":       {service: dualStack, endpoints: []string{ready}, reasons: []reason{reasonIPFamily}},
		"a spare family":   {ipv6: true, endpoints: []string{ready}},
		"externally local": {service: `spec: {externalTrafficPolicy: Local}`, endpoints: []string{ready}},
		"internally local": {service: `spec: {internalTrafficPolicy: Local}`, endpoints: []string{"10.1.0.2 on  ready serving"}, reasons: []reason{reasonTrafficPolicy}},
		"prefers a zone":   {service: `spec: {trafficDistribution: PreferClose}`, endpoints: []string{ready}, reasons: []reason{reasonTopology}},
		"session affinity": {service: `spec: {sessionAffinity: ClientIP}`, endpoints: []string{ready}},
	} {
		t.Run(name, func(t *testing.T) {
			f := facts{service: trimService(newService(t, "web", test.service)), nodeState: testNodeState, gateway: gatewayPod("10.1.0.2"), withdrawn: test.withdrawn}
			if test.ipv6 {
				f.gateway = gatewayPod("fd01::2", "10.1.0.2")
			}
			if p := trimPod(newPod(t, "a", test.pod)); p.unrouted {
				f.unrouted = append(f.unrouted, p)
			}
			if test.policy != "" {
				f.policies = policy.Set{policy.Compile(newPolicy(t, test.policy))}
			}
			endpoints, warnings := plan(f)
			var got []string
			for _, e := range endpoints {
				got = append(got, fmt.Sprint(e.address, " on ", e.node, word(e.ready, " ready"), word(e.serving, " serving")))
			}
			equal(t, "endpoints", test.endpoints, got)
			equal(t, "warnings", test.reasons, reasonsOf(warnings))
		})
	}
}

func word(said bool, text string) string {
	if said {
		return text
	}
	return ""
}

func TestSliceHasThePortsThatThePodHas(t *testing.T) {
	s := trimService(newService(t, "web", `
		metadata: {labels: {team: a, kubernetes.io/service-name: other, service.kubernetes.io/headless: ""}},
		spec: {ports: [
			{name: named, targetPort: http, protocol: TCP, appProtocol: kubernetes.io/h2c},
			{name: number, targetPort: 8080, protocol: TCP},
			{name: sidecar, targetPort: proxy, protocol: TCP},
			{name: init, targetPort: setup, protocol: TCP},
			{name: other-protocol, targetPort: dns, protocol: TCP}]}`))
	p := trimPod(newPod(t, "a", terminating, `spec: {initContainers: [
		{ports: [{name: setup, containerPort: 1, protocol: TCP}]},
		{restartPolicy: Always, ports: [{name: proxy, containerPort: 15000, protocol: TCP}, {name: dns, containerPort: 53, protocol: UDP}]}]}`))
	e := endpoint{pod: p, address: gatewayPod("10.1.0.2").IPs[0], node: "home", serving: true}

	owner := trimNamespace(gatewayNamespace(t))
	got := buildSlice(s, e, map[int32]int32{8080: 20000, 15000: 20001, 1: 20002, 53: 20003}, owner)
	equal(t, "named after the Service", true, strings.HasPrefix(got.Name, "web-"))
	equal(t, "the slice", decode[discoveryv1.EndpointSlice](t, `
		metadata: {
			namespace: shop, name: `+got.Name+`,
			labels: {team: a, kubernetes.io/service-name: web, endpointslice.kubernetes.io/managed-by: gateway.virtual-kubelet.io},
			annotations: {virtual-kubelet.io/target-ports: '{"20000":8080,"20001":15000}'},
			ownerReferences: [{apiVersion: v1, kind: Namespace, name: gate, uid: uid-gate}]},
		addressType: IPv4,
		ports: [
			{name: named, port: 20000, protocol: TCP, appProtocol: kubernetes.io/h2c},
			{name: number, port: 20000, protocol: TCP},
			{name: sidecar, port: 20001, protocol: TCP}],
		endpoints: [{
			addresses: [10.1.0.2], nodeName: home, conditions: {ready: false, serving: true, terminating: true},
			targetRef: {kind: Pod, namespace: shop, name: a, uid: uid-a}}]`), got)
	equal(t, "a slice with no port", nil, buildSlice(s, e, nil, owner))
}
