package balancer

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

type action uint8

const (
	// publish writes the hosts' addresses, or why there are none.
	publish action = iota
	// cleanUp removes our condition and finalizer from a Service that no node has a claim on.
	cleanUp
	claim
	mirror
	// release removes the mirror, and then the claim.
	release
)

// step is what is to be done about one Service, and by whom.
type step struct {
	service *v1.Service
	action  action
	// writer is empty if no node that serves the namespace is Ready. Any agent that
	// does may then write: all would write the same, and only one write can succeed.
	writer string
	status serviceStatus
}

type plan map[types.NamespacedName]step

// plan has a step for each Service that concerns the gate.
func (v view) plan() plan {
	p := plan{}
	var hosted []*v1.Service
	for _, service := range v.services {
		if !concerns(service) {
			continue
		}
		s := v.assign(service)
		p[keyOf(service)] = s
		if s.action == publish {
			hosted = append(hosted, service)
		}
	}
	for key, status := range v.hostStatuses(hosted) {
		s := p[key]
		s.status = status
		// With no single writer, a write of the digest alone is skipped. Otherwise this agent
		// and an older one, which removes the digest, would undo each other's writes for ever.
		withoutDigest := s
		withoutDigest.status.held = 0
		if s.writer == "" && withoutDigest.done() {
			s = withoutDigest
		}
		p[key] = s
	}
	return p
}

func (v view) assign(service *v1.Service) step {
	leaving := !isOurs(service) || service.DeletionTimestamp != nil
	switch claimed := claimOf(service); {
	case claimed != "" && leaving:
		return step{service: service, action: release, writer: claimed}
	case claimed != "":
		return step{service: service, action: mirror, writer: claimed}
	case leaving:
		return step{service: service, action: cleanUp, writer: v.writer(service.Namespace)}
	}
	if claimant := v.claimant(service); claimant != "" {
		return step{service: service, action: claim, writer: claimant}
	}
	return step{service: service, action: publish, writer: v.writer(service.Namespace)}
}

// writer is the node that looks after a namespace's unclaimed Services. Hosts come first, as only they see kube-proxy's mode.
func (v view) writer(namespace string) string {
	nodes := slices.Concat(v.serving(namespace))
	if i := slices.IndexFunc(nodes, func(n *gatedNode) bool { return n.ready }); i >= 0 {
		return nodes[i].Name
	}
	return ""
}

// serving returns the nodes of each kind that serve the namespace, Ready or not.
func (v view) serving(namespace string) (hosts, remotes []*gatedNode) {
	for _, n := range v.nodes {
		switch {
		case !n.serves(namespace):
		case n.remote:
			remotes = append(remotes, n)
		default:
			hosts = append(hosts, n)
		}
	}
	return hosts, remotes
}

// claimant is the node that should mirror an unclaimed Service, or nothing. A claim
// is permanent, so none is made while the pods could still be scheduled elsewhere.
func (v view) claimant(service *v1.Service) string {
	hosts, remotes := v.serving(service.Namespace)
	used := sets.New[string]()
	for _, slice := range v.slices[keyOf(service)] {
		for _, e := range slice.endpoints {
			used.Insert(e.node)
		}
	}
	hasPods := func(n *gatedNode) bool { return used.Has(n.Name) }
	named := func(n *gatedNode) bool { return n.Name == service.Annotations[ClaimAnnotation] }

	fits := hasPods
	switch {
	case slices.ContainsFunc(remotes, named):
		fits = named
	case slices.ContainsFunc(hosts, hasPods):
		return ""
	case len(hosts) == 0 && len(remotes) == 1 && len(used) == 0:
		fits = func(*gatedNode) bool { return true }
	}
	if i := slices.IndexFunc(remotes, func(n *gatedNode) bool { return n.ready && fits(n) }); i >= 0 {
		return remotes[i].Name
	}
	return ""
}

// needsBackend reports whether the step's result depends on a mirror.
func (s step) needsBackend() bool { return s.action == mirror || s.action == release }

// result is the Service after a step that needs no backend.
func (s step) result() *v1.Service {
	switch s.action {
	case claim:
		return withClaim(s.service, s.writer)
	case cleanUp:
		return cleanedUp(s.service)
	}
	return dropFinalizer(withStatus(s.service, s.status))
}

func (s step) done() bool {
	return !s.needsBackend() && equality.Semantic.DeepEqual(s.service, s.result())
}

func (s step) same(other step) bool {
	return other.service != nil && s.service.ResourceVersion == other.service.ResourceVersion && s.action == other.action &&
		s.status.message == other.status.message && equality.Semantic.DeepEqual(s.status.ingress, other.status.ingress)
}

// sameDesiredState reports whether the steps ask the same of a backend.
func (s step) sameDesiredState(other step) bool {
	return other.service != nil && s.action == other.action && s.service.UID == other.service.UID &&
		maps.Equal(s.service.Annotations, other.service.Annotations) && equality.Semantic.DeepEqual(&s.service.Spec, &other.service.Spec)
}

// dueFrom returns the steps that are left for a node's agent, which may be confined to a namespace.
func (p plan) dueFrom(node, only string) plan {
	due := plan{}
	for key, s := range p {
		if (s.writer == node || s.writer == "" && (only == "" || only == key.Namespace)) && !s.done() {
			due[key] = s
		}
	}
	return due
}
