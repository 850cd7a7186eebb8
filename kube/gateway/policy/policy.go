// Package policy evaluates NetworkPolicies for TCP connections. What it cannot understand allows nothing.
package policy

import (
	"net/netip"
	"slices"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// NamedPort is a TCP port of a container.
type NamedPort struct {
	Name   string
	Number int32
}

// Peer is one end of a connection.
type Peer struct {
	// Namespace is empty for an end that is not known to be a pod, and the labels are then not read.
	Namespace               string
	Labels, NamespaceLabels labels.Labels
	// IP is 0.0.0.0 or :: for an end that may have any address of that family.
	IP    netip.Addr
	Ports []NamedPort
}

// Connection leads from a peer to a port of another. Port is zero if it may be any.
type Connection struct {
	From, To Peer
	Port     int32
}

// Direction is a connection's, as a pod sees it.
type Direction int

// The directions.
const (
	Ingress Direction = iota
	Egress
)

// Policy is a NetworkPolicy, ready to be evaluated.
type Policy struct {
	name string
	pods labels.Selector
	// rules has an entry, which may be empty, for each direction in which the pods are isolated.
	rules map[Direction][]rule
}

// Compile reads a policy as the API server returns it, with its policyTypes filled in.
func Compile(source *networkingv1.NetworkPolicy) *Policy {
	spec := source.Spec
	p := &Policy{name: source.Name, rules: map[Direction][]rule{}}
	var err error
	if p.pods, err = metav1.LabelSelectorAsSelector(&spec.PodSelector); err != nil {
		// It may mean any pod of the namespace.
		p.pods, spec.Ingress, spec.Egress = labels.Everything(), nil, nil
	}
	if slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeIngress) {
		p.rules[Ingress] = nil
		for _, r := range spec.Ingress {
			p.rules[Ingress] = append(p.rules[Ingress], compileRule(source.Namespace, r.From, r.Ports))
		}
	}
	if slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeEgress) {
		p.rules[Egress] = nil
		for _, r := range spec.Egress {
			p.rules[Egress] = append(p.rules[Egress], compileRule(source.Namespace, r.To, r.Ports))
		}
	}
	return p
}

func (p *Policy) isolates(direction Direction, pod labels.Labels) bool {
	_, applies := p.rules[direction]
	return applies && p.pods.Matches(pod)
}

// Set holds the policies of one namespace.
type Set []*Policy

// Isolating returns the sorted names of the policies that isolate a pod of the namespace.
func (s Set) Isolating(direction Direction, pod labels.Labels) (names []string) {
	for _, p := range s {
		if p.isolates(direction, pod) {
			names = append(names, p.name)
		}
	}
	slices.Sort(names)
	return names
}

// Allows reports whether the policies consent to a connection. For Ingress they
// must be those of its destination's namespace, and for Egress those of its source's.
func (s Set) Allows(direction Direction, c Connection) bool {
	pod, other := c.To, c.From
	if direction == Egress {
		pod, other = c.From, c.To
	}
	isolated := false
	for _, p := range s {
		if !p.isolates(direction, pod.Labels) {
			continue
		}
		isolated = true
		if slices.ContainsFunc(p.rules[direction], func(r rule) bool { return r.hasPort(c.To, c.Port) && r.hasPeer(other) }) {
			return true
		}
	}
	return !isolated
}
