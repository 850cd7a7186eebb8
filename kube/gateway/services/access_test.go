package services

import (
	"cmp"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/vkubelet/vkubelet/kube/gateway/policy"
)

const (
	exported      = `metadata: {labels: {virtual-kubelet.io/export: "true"}}`
	exportedToAll = `metadata: {labels: {virtual-kubelet.io/export: all}}`
	asClient      = `metadata: {labels: {app: client}}`

	ingress      = `podSelector: {matchLabels: {app: web}}, policyTypes: [Ingress], ingress: `
	egress       = `podSelector: {matchLabels: {app: client}}, policyTypes: [Egress], egress: `
	admitGateway = ingress + `[{from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: gate}}, podSelector: {matchLabels: {app: gateway}}}]}]`
)

func TestAccess(t *testing.T) {
	const (
		elsewhere   = `metadata: {namespace: lab}`
		noSelector  = `spec: {selector: null, ports: [{targetPort: 5432}]}`
		notOpen     = "no such Service is exported"
		notAdmitted = "does not admit the gateway"
		noEgress    = "fence isolates the pod for egress"
	)
	for name, test := range map[string]struct {
		label, service, caller, policy string
		// second makes a further pod of the Service, beside one at home.
		second  string
		refusal string
		reasons []reason
	}{
		"own namespace":     {},
		"another namespace": {caller: elsewhere, refusal: notOpen},
		"all namespaces":    {label: exportedToAll, caller: elsewhere},
		"not exported":      {label: `metadata: {}`, service: `spec: {clusterIPs: [None]}`, refusal: notOpen},
		"a wrong label":     {label: `metadata: {labels: {virtual-kubelet.io/export: "yes"}}`, refusal: notOpen, reasons: []reason{reasonExportLabel}},
		"another port":      {service: `spec: {ports: [{port: 81}]}`, refusal: "no TCP port 80"},
		"UDP":               {service: `spec: {ports: [{protocol: UDP}]}`, refusal: "no TCP port 80", reasons: []reason{reasonProtocol}},
		"headless":          {service: `spec: {clusterIPs: [None]}`, refusal: "no cluster IP", reasons: []reason{reasonNoClusterIP}},
		"IPv6":              {service: `spec: {clusterIPs: ["fd00::5"]}`, refusal: "no IPv6 address", reasons: []reason{reasonIPFamily}},
		"IPv6 first":        {service: `spec: {clusterIPs: ["fd00::5", 10.96.0.5]}`},
		"affinity":          {service: `spec: {sessionAffinity: ClientIP}`, reasons: []reason{reasonSessionAffinity}},
		"internally local":  {service: `spec: {internalTrafficPolicy: Local}`, reasons: []reason{reasonTrafficPolicy}},

		"admits the gateway":      {policy: admitGateway},
		"admits its address":      {policy: ingress + `[{from: [{ipBlock: {cidr: 10.1.0.2/32}}], ports: [{port: http}]}]`},
		"admits the caller alone": {policy: ingress + `[{from: [{podSelector: {}}]}]`, refusal: notAdmitted, reasons: []reason{reasonNotAdmitted}},
		"admits the wrong port":   {policy: ingress + `[{ports: [{port: 80}]}]`, refusal: notAdmitted, reasons: []reason{reasonNotAdmitted}},
		"no hint to a stranger":   {policy: ingress + `[]`, caller: elsewhere, refusal: notOpen, reasons: []reason{reasonNotAdmitted}},
		"one pod refuses": {
			policy: ingress + `[{ports: [{port: 8080}]}]`, second: `spec: {containers: [{ports: [{containerPort: 9090}]}]}, status: {podIP: 10.1.0.8, podIPs: [{ip: 10.1.0.8}]}`,
			refusal: notAdmitted, reasons: []reason{reasonNotAdmitted},
		},
		"an offloaded pod that is not exposed": {policy: ingress + `[{ports: [{port: 8080}]}]`, second: `spec: {containers: [{ports: [{containerPort: 9090}]}]}`},

		"egress denied":               {policy: egress + `[]`, refusal: noEgress},
		"egress to the pods":          {policy: egress + `[{to: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: 8080}]}]`, second: notReady},
		"egress to the Service's IP":  {policy: egress + `[{to: [{ipBlock: {cidr: 10.96.0.0/12}}]}]`, refusal: noEgress},
		"egress and a pending pod":    {policy: egress + `[{to: [{ipBlock: {cidr: 10.1.0.9/32}}]}]`, second: `status: {phase: Pending}`},
		"egress and an offloaded pod": {policy: egress + `[{to: [{ipBlock: {cidr: 10.1.0.9/32}}]}]`, second: notReady, refusal: noEgress},
		"egress to unknown pods":      {policy: egress + `[{to: [{namespaceSelector: {}}]}]`, service: noSelector, refusal: noEgress},
		"egress to anywhere":          {policy: egress + `[{ports: [{port: 5432}]}]`, service: noSelector},
	} {
		t.Run(name, func(t *testing.T) {
			s := trimService(newService(t, "web", cmp.Or(test.label, exported), test.service))
			var pods []*pod
			for _, changes := range []string{atHome, test.second} {
				if p := trimPod(newPod(t, "a", changes)); changes != "" && s.selects(p) {
					pods = append(pods, p)
				}
			}
			policies := map[string]policy.Set{}
			if test.policy != "" {
				policies["shop"] = policy.Set{policy.Compile(newPolicy(t, test.policy))}
			}
			e := export{
				service: s, pods: func() []*pod { return pods }, nodeState: testNodeState,
				policies:        func(namespace string) policy.Set { return policies[namespace] },
				namespaceLabels: func(name string) labels.Labels { return labels.Set{"kubernetes.io/metadata.name": name} },
				gateway:         gatewayPod("10.1.0.2"), gatewayLabels: labels.Set{"app": "gateway"},
			}
			switch address, err := e.decide(trimPod(newPod(t, "caller", asClient, test.caller)), 80); {
			case test.refusal == "":
				must(t, err)
				equal(t, "the address", "10.96.0.5:80", address.String())
			case err == nil || !strings.Contains(err.Error(), test.refusal):
				t.Errorf("got %v, want a refusal with %q", err, test.refusal)
			}
			equal(t, "warnings", test.reasons, reasonsOf(e.warnings()))
		})
	}
}
