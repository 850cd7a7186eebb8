package services

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube/gateway"
)

const (
	dialTimeout = 5 * time.Second
	// A node may start a pod before the gateway's cache has it.
	podTimeout, podPollPeriod = 2 * time.Second, 20 * time.Millisecond
)

var errUnknownPod = errors.New("the gateway knows no such pod on the node: it has ended, or is a static pod")

// DialExport connects a pod of the node to an exported Service. ctx bounds the dialling only. allowed ends
// when the pod's right does. The caller closes conn and then calls done. An error's text is fit for the pod's owner.
func (c *Controller) DialExport(ctx context.Context, node string, request gateway.Request) (conn net.Conn, allowed context.Context, done func(), err error) {
	known := func(context.Context) (bool, error) {
		return c.leading.Load() && c.caches.livePod(request.Pod) != nil, nil
	}
	if wait.PollUntilContextTimeout(ctx, podPollPeriod, podTimeout, true, known) != nil {
		return nil, nil, nil, errUnknownPod
	}
	allowed, revoke := context.WithCancelCause(context.Background())
	g := &grant{access: access{node, request.Pod, cache.NewObjectName(request.Namespace, request.Service), request.Port}, revoke: revoke}
	done = func() { c.exports.remove(g) }
	if err := c.exports.add(g); err != nil {
		done()
		return nil, nil, nil, err
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	if conn, err = dialer.DialContext(ctx, "tcp", g.address.String()); err != nil {
		done()
		return nil, nil, nil, fmt.Errorf("the gateway cannot connect to the Service, which may have no ready pod: %w", err)
	}
	return conn, allowed, done, nil
}

// access is what a pod asks for.
type access struct {
	node    string
	pod     types.UID
	service cache.ObjectName
	port    int32
}

// grant is the right to one connection.
type grant struct {
	access  access
	address netip.AddrPort
	revoke  context.CancelCauseFunc
}

// exports holds the grants, and revokes those that would no longer be given.
type exports struct {
	caches *caches
	opts   Options
	warner *warner

	// mu is held from a decision until its grant is listed, so that no review misses it.
	mu     sync.Mutex
	grants map[cache.ObjectName]sets.Set[*grant]
	// selected spares each connection a search of the Service's namespace.
	selected map[cache.ObjectName][]*pod
}

func newExports(caches *caches, opts Options) *exports {
	return &exports{
		caches: caches, opts: opts, warner: newWarner(opts.Events),
		grants: map[cache.ObjectName]sets.Set[*grant]{}, selected: map[cache.ObjectName][]*pod{},
	}
}

func (x *exports) add(g *grant) (err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if g.address, err = x.decide(g.access); err != nil {
		return err
	}
	if x.grants[g.access.service] == nil {
		x.grants[g.access.service] = sets.New[*grant]()
	}
	x.grants[g.access.service].Insert(g)
	return nil
}

func (x *exports) remove(g *grant) {
	g.revoke(nil)
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.grants[g.access.service].Delete(g).Len() == 0 {
		delete(x.grants, g.access.service)
	}
}

// usedBy returns the Services to which a pod has connections.
func (x *exports) usedBy(pod types.UID) (services []cache.ObjectName) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for service, grants := range x.grants {
		for g := range grants {
			if g.access.pod == pod {
				services = append(services, service)
				break
			}
		}
	}
	return services
}

// forgetPods follows a change of a Service, or of a pod that it selects.
func (x *exports) forgetPods(service cache.ObjectName) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.selected, service)
}

// review decides again on a Service's grants, and tells its owner what is wrong.
func (x *exports) review(key cache.ObjectName) {
	x.mu.Lock()
	defer x.mu.Unlock()
	// Many connections share one access.
	refusals := map[access]error{}
	for g := range x.grants[key] {
		err, decided := refusals[g.access]
		if !decided {
			_, err = x.decide(g.access)
			refusals[g.access] = err
		}
		if err != nil {
			g.revoke(err)
		}
	}
	var warnings []warning
	if s, found := x.caches.services.Get(key.Namespace, key.Name); found {
		warnings = x.exportOf(s).warnings()
	}
	x.warner.set(key, warnings)
}

func (x *exports) decide(a access) (netip.AddrPort, error) {
	caller := x.caches.livePod(a.pod)
	if caller == nil || caller.node != a.node || caller.mirror {
		return netip.AddrPort{}, errUnknownPod
	}
	s, found := x.caches.services.Get(a.service.Namespace, a.service.Name)
	if !found {
		return netip.AddrPort{}, errNotOpen
	}
	return x.exportOf(s).decide(caller, a.port)
}

func (x *exports) exportOf(s *service) export {
	e := export{
		service: s, pods: func() []*pod { return x.podsOf(s) },
		policies: x.caches.policySet, namespaceLabels: x.caches.namespaceLabels, nodeState: x.opts.Nodes.State,
		gateway: x.opts.Pod, gatewayLabels: labels.Set{},
	}
	if own, found := x.caches.pods.Get(x.opts.Pod.Namespace, x.opts.Pod.Name); found {
		e.gatewayLabels = own.labels
	}
	return e
}

func (x *exports) podsOf(s *service) []*pod {
	pods, known := x.selected[s.key()]
	if !known {
		pods = slices.Clone(slices.DeleteFunc(x.caches.podsIn(s.namespace), func(p *pod) bool { return !s.selects(p) }))
		x.selected[s.key()] = pods
	}
	return pods
}
