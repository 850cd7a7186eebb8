package exports

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// relayKey marks a remote pod that depends on the relay, and has the name server's address.
const relayKey = remoteapi.KeyPrefix + "relay"

// These are the API's limits for a dnsConfig.
const maxNameservers, maxSearches, maxSearchLine = 3, 32, 2048

// NotReady says why a pod must wait for the relay.
type NotReady struct{ cause string }

func (n *NotReady) Error() string {
	return "waiting for the relay in the remote cluster, through which the pod reaches this cluster's Services: " + n.cause
}

// Access is what a remote pod needs to find the exported Services. The zero value changes nothing.
type Access struct {
	// Env has the variables for Services, in order of name.
	Env []v1.EnvVar
	// AwaitsAddress is as the Controller's method says.
	AwaitsAddress bool
	dnsAddress    string
	dnsConfig     *v1.PodDNSConfig
}

// Apply gives a new remote pod its name server.
func (a Access) Apply(remote *v1.Pod) {
	if a.dnsAddress != "" {
		remote.Annotations[relayKey] = a.dnsAddress
	}
	if a.dnsConfig != nil {
		remote.Spec.DNSPolicy, remote.Spec.DNSConfig = v1.DNSNone, a.dnsConfig
	}
}

func usesClusterDNS(home *v1.Pod) bool {
	return home.Spec.DNSPolicy != v1.DNSDefault && home.Spec.DNSPolicy != v1.DNSNone
}

func hasServiceLinks(home *v1.Pod) bool {
	return ptr.Deref(home.Spec.EnableServiceLinks, v1.DefaultEnableServiceLinks)
}

func needsRelay(home *v1.Pod) bool {
	return !home.Spec.HostNetwork && (usesClusterDNS(home) || hasServiceLinks(home))
}

// AwaitsAddress reports whether the pod's containers must be held back until it shows its address. A kubelet
// reports none while the first postStart hooks run, so one that needs an exported Service would never get through.
func (c *Controller) AwaitsAddress(home *v1.Pod) bool {
	first := home.Spec.Containers
	if len(home.Spec.InitContainers) > 0 {
		first = home.Spec.InitContainers[:1]
	}
	return c.opts.Exports != nil && needsRelay(home) &&
		slices.ContainsFunc(first, func(container v1.Container) bool {
			return container.Lifecycle != nil && container.Lifecycle.PostStart != nil
		})
}

// Prepare is for a pod that SetPod has recorded, and that is about to be made. Until the relay
// serves its exports, the error is a [*NotReady] or provider.ErrAgain, and a Wake follows.
func (c *Controller) Prepare(home *v1.Pod) (Access, error) {
	if c.opts.Exports == nil {
		return Access{}, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.pods[home.UID]
	if p == nil {
		return Access{}, provider.ErrAgain // it has just ended
	}
	if home.Spec.HostNetwork {
		c.warnOnceLocked(p, reasonHostNetwork, "With hostNetwork the pod shares its address with others in the remote cluster, "+
			"so it cannot reach this cluster's exported Services, and has the remote DNS.")
	}
	if !needsRelay(home) {
		return Access{}, nil
	}
	if err := c.checkReadyLocked(p); err != nil {
		p.waiting = true
		return Access{}, err
	}
	access := Access{Env: c.view.serviceEnv(home), AwaitsAddress: c.AwaitsAddress(home), dnsAddress: c.view.dnsAddress}
	if usesClusterDNS(home) {
		var cut bool
		if access.dnsConfig, cut = homeDNSConfig(home, access.dnsAddress, c.opts.Domain); cut {
			c.warnOnceLocked(p, reasonDNSLimits, fmt.Sprintf("The DNS limits leave room only for the name servers %s, and the search path %s.",
				strings.Join(access.dnsConfig.Nameservers, " "), strings.Join(access.dnsConfig.Searches, " ")))
		}
	}
	return access, nil
}

func (c *Controller) checkReadyLocked(p *pod) error {
	switch {
	case c.failure != nil:
		return &NotReady{c.failure.Error()}
	// Only once a pass has counted the pod will every later one keep the mirrors for it.
	case c.view == nil || c.view.pods[p.home.UID] == "":
		return provider.ErrAgain
	case c.view.notServing != "":
		return &NotReady{c.view.notServing}
	}
	if err := c.view.mirrorError(p.namespace); err != nil {
		return &NotReady{err.Error()}
	}
	// The pod's first question may go to any of the relay's pods.
	var ready, behind bool
	for _, r := range c.relays {
		switch {
		case !r.serving:
		case r.err != nil:
			return &NotReady{"the agent cannot link to it: " + r.err.Error()}
		case r.link == nil || r.tableVersion < c.exportsVersion:
			behind = true
		default:
			ready = true
		}
	}
	if behind || !ready {
		return provider.ErrAgain
	}
	return nil
}

// mirrorError is nil if all that the pods of a namespace may reach is mirrored.
func (v *view) mirrorError(namespace string) error {
	for _, service := range v.exports[namespace] {
		if err := v.unmirrored[nameOf(service)]; err != nil {
			return fmt.Errorf("cannot mirror the Service %s in the remote cluster: %w", nameOf(service), err)
		}
	}
	return nil
}

// Env returns the variables for a container that is added to a pod.
func (c *Controller) Env(home *v1.Pod) []v1.EnvVar {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.view == nil || c.view.pods[home.UID] == "" {
		return nil
	}
	return c.view.serviceEnv(home)
}

func (v *view) serviceEnv(home *v1.Pod) (env []v1.EnvVar) {
	if !hasServiceLinks(home) {
		return nil
	}
	vars := map[string]string{}
	for _, service := range v.exports[home.Namespace] {
		// The variables of a Service named kubernetes stay those of the home API server.
		if export, mirrored := v.byName[nameOf(service)]; mirrored && service.Namespace == home.Namespace && service.Name != "kubernetes" {
			podspec.AddServiceVars(vars, export.AsService())
		}
	}
	for _, name := range slices.Sorted(maps.Keys(vars)) {
		env = append(env, v1.EnvVar{Name: name, Value: vars[name]})
	}
	return env
}

// homeDNSConfig is what ClusterFirst means at home, with the relay as the name server. cut
// says that some of the pod's own dnsConfig did not fit.
func homeDNSConfig(home *v1.Pod, server, domain string) (_ *v1.PodDNSConfig, cut bool) {
	own := ptr.Deref(home.Spec.DNSConfig, v1.PodDNSConfig{})
	servers := appendNew([]string{server}, own.Nameservers)
	searches := appendNew([]string{home.Namespace + ".svc." + domain, "svc." + domain, domain}, own.Searches)
	config := &v1.PodDNSConfig{
		Nameservers: servers[:min(len(servers), maxNameservers)], Searches: searches[:min(len(searches), maxSearches)],
		Options: []v1.PodDNSConfigOption{{Name: "ndots", Value: new("5")}},
	}
	for len(strings.Join(config.Searches, " ")) > maxSearchLine {
		config.Searches = config.Searches[:len(config.Searches)-1]
	}
	for _, option := range own.Options {
		config.Options = append(slices.DeleteFunc(config.Options, func(o v1.PodDNSConfigOption) bool { return o.Name == option.Name }), option)
	}
	return config, len(config.Nameservers) < len(servers) || len(config.Searches) < len(searches)
}

func appendNew(list, more []string) []string {
	for _, item := range more {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}
