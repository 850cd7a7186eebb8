package policy

import (
	"net/netip"
	"slices"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"
)

func compile(t *testing.T, namespace string, specs ...string) (set Set) {
	t.Helper()
	for i, spec := range specs {
		var source networkingv1.NetworkPolicy
		source.Namespace, source.Name = namespace, string(rune('z'-i))
		if err := yaml.UnmarshalStrict([]byte("{"+spec+"}"), &source.Spec); err != nil {
			t.Fatal(err)
		}
		set = append(set, Compile(&source))
	}
	return set
}

func peer(namespace, app, ip string, ports ...NamedPort) Peer {
	return Peer{
		Namespace: namespace, Labels: labels.Set{"app": app}, NamespaceLabels: labels.Set{"name": namespace},
		IP: netip.MustParseAddr(ip), Ports: ports,
	}
}

func webToDatabase() Connection {
	return Connection{
		From: peer("front", "web", "10.1.0.5", NamedPort{"http", 5432}),
		To:   peer("back", "db", "10.2.0.7", NamedPort{"sql", 5432}, NamedPort{"metrics", 9187}),
		Port: 5432,
	}
}

func TestIngressRules(t *testing.T) {
	for rules, want := range map[string]bool{
		``:                            false,
		`{}`:                          true,
		`{from: [{}]}`:                false,
		`{from: [{podSelector: {}}]}`: false,
		`{from: [{podSelector: {matchLabels: {app: web}}}]}`:                                                         false,
		`{from: [{namespaceSelector: {}}]}`:                                                                          true,
		`{from: [{namespaceSelector: {matchLabels: {name: front}}}]}`:                                                true,
		`{from: [{namespaceSelector: {matchLabels: {name: back}}}]}`:                                                 false,
		`{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: web}}}]}`:                                  true,
		`{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: db}}}]}`:                                   false,
		`{from: [{podSelector: {matchLabels: {app: db}}}, {namespaceSelector: {}}]}`:                                 true,
		`{from: [{namespaceSelector: {matchExpressions: [{key: name, operator: NotIn, values: [front]}]}}]}`:         false,
		`{from: [{namespaceSelector: {matchExpressions: [{key: name, operator: Resembles, values: [back]}]}}]}`:      false,
		`{from: [{ipBlock: {cidr: 10.1.0.0/16}}]}`:                                                                   true,
		`{from: [{ipBlock: {cidr: 10.2.0.0/16}}]}`:                                                                   false,
		`{from: [{ipBlock: {cidr: "::/0"}}]}`:                                                                        false,
		`{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/24]}}]}`:                                             false,
		`{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.1.0/24]}}]}`:                                             true,
		`{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [010.1.0.0/24]}}]}`:                                            false,
		`{ports: [{port: 5432}]}`:                                                                                    true,
		`{ports: [{port: 5433}]}`:                                                                                    false,
		`{ports: [{port: 5432, protocol: UDP}]}`:                                                                     false,
		`{ports: [{protocol: TCP}]}`:                                                                                 true,
		`{ports: [{port: 5000, endPort: 5432}]}`:                                                                     true,
		`{ports: [{port: 5000, endPort: 5431}]}`:                                                                     false,
		`{ports: [{port: 80}, {port: sql}]}`:                                                                         true,
		`{ports: [{port: metrics}]}`:                                                                                 false,
		`{ports: [{port: http}]}`:                                                                                    false,
		`{from: [{namespaceSelector: {}}], ports: [{port: 80}]}, {from: [{podSelector: {}}], ports: [{port: 5432}]}`: false,
	} {
		set := compile(t, "back", "policyTypes: [Ingress], ingress: ["+rules+"]")
		if got := set.Allows(Ingress, webToDatabase()); got != want {
			t.Errorf("%s: allowed is %t", rules, got)
		}
	}
}

func TestEgressRules(t *testing.T) {
	neighbour, anywhere := webToDatabase(), webToDatabase()
	neighbour.To.Namespace = "front"
	anywhere.To = Peer{IP: netip.IPv4Unspecified()}
	for _, test := range []struct {
		rules      string
		connection Connection
		want       bool
	}{
		{``, webToDatabase(), false},
		{`{to: [{podSelector: {matchLabels: {app: db}}}]}`, webToDatabase(), false},
		{`{to: [{podSelector: {matchLabels: {app: db}}}]}`, neighbour, true},
		{`{to: [{namespaceSelector: {matchLabels: {name: back}}}]}`, webToDatabase(), true},
		{`{to: [{ipBlock: {cidr: 10.2.0.0/16}}]}`, webToDatabase(), true},
		{`{ports: [{port: sql}]}`, webToDatabase(), true},
		{`{ports: [{port: http}]}`, webToDatabase(), false},
		{`{ports: [{port: 5432}]}`, anywhere, true},
		{`{to: [{namespaceSelector: {}}]}`, anywhere, false},
		{`{to: [{ipBlock: {cidr: 0.0.0.0/0}}]}`, anywhere, true},
		{`{to: [{ipBlock: {cidr: 0.0.0.0/1}}]}`, anywhere, false},
		{`{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}]}`, anywhere, false},
	} {
		set := compile(t, "front", "policyTypes: [Egress], egress: ["+test.rules+"]")
		if got := set.Allows(Egress, test.connection); got != test.want {
			t.Errorf("%s to %q: allowed is %t", test.rules, test.connection.To.Namespace, got)
		}
	}
}

func TestPoliciesIsolateAndAddUp(t *testing.T) {
	const deny, other = "policyTypes: [Ingress]", "podSelector: {matchLabels: {app: cache}}, policyTypes: [Ingress]"
	for name, test := range map[string]struct {
		specs, isolating []string
		allowed          bool
	}{
		"none":                   {nil, nil, true},
		"for another pod":        {[]string{other}, nil, true},
		"for egress":             {[]string{"policyTypes: [Egress], ingress: [{ports: [{port: 80}]}]"}, nil, true},
		"one that allows":        {[]string{deny, deny + ", ingress: [{}]"}, []string{"y", "z"}, true},
		"another pod's rule":     {[]string{deny, other + ", ingress: [{}]"}, []string{"z"}, false},
		"an unreadable selector": {[]string{deny + ", ingress: [{}], podSelector: {matchExpressions: [{key: a, operator: Resembles}]}"}, []string{"z"}, false},
	} {
		set, c := compile(t, "back", test.specs...), webToDatabase()
		if got := set.Isolating(Ingress, c.To.Labels); !slices.Equal(got, test.isolating) {
			t.Errorf("%s: isolated by %v, want %v", name, got, test.isolating)
		}
		if got := set.Allows(Ingress, c); got != test.allowed {
			t.Errorf("%s: allowed is %t", name, got)
		}
	}
}
