package services

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
)

const (
	requestTimeout = 30 * time.Second
	// writesPerService run at once, as one Service may have thousands of slices to rewrite.
	writesPerService = 16
	// cacheLag is how long the result of a write counts for more than a cache that does not show it.
	cacheLag = 5 * time.Second
)

// sliceSet has a record of each slice that a Service may have. Only the holder of its lock writes them.
type sliceSet struct {
	mu      sync.Mutex
	records map[string]*sliceRecord
	// users counts those who hold the lock or wait for it. Controller.mu guards it.
	users int
}

type sliceRecord struct {
	held heldPorts
	// written is the result of the last write, until the cache shows it or trustUntil passes.
	written    digest
	trustUntil time.Time
	// failed says that the last write may or may not have happened.
	failed bool
}

// wanted is what a Service's slices should be. One that is in neither field is deleted.
type wanted struct {
	slices    map[string]*discoveryv1.EndpointSlice
	untouched sets.Set[string]
}

func (c *Controller) lockSlices(service cache.ObjectName) *sliceSet {
	c.mu.Lock()
	set := c.sliceSets[service]
	if set == nil {
		set = &sliceSet{records: map[string]*sliceRecord{}}
		c.sliceSets[service] = set
	}
	set.users++
	c.mu.Unlock()
	set.mu.Lock()
	return set
}

func (c *Controller) unlockSlices(service cache.ObjectName, set *sliceSet) {
	defer set.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if set.users--; set.users == 0 && len(set.records) == 0 {
		delete(c.sliceSets, service)
	}
}

func (s *sliceSet) record(name string) *sliceRecord {
	if s.records[name] == nil {
		s.records[name] = &sliceRecord{held: heldPorts{}}
	}
	return s.records[name]
}

// current is what the API server has, as far as is known.
func (r *sliceRecord) current(cached digest) digest {
	if cached != r.written && time.Now().Before(r.trustUntil) {
		return r.written
	}
	r.trustUntil = time.Time{}
	return cached
}

// sync makes a Service's slices what its plan says.
func (c *Controller) sync(ctx context.Context, key cache.ObjectName) error {
	if c.isOwnService(key) {
		return nil
	}
	set := c.lockSlices(key)
	defer c.unlockSlices(key, set)

	current := map[string]digest{}
	for _, slice := range c.caches.slicesOf(key.String()) {
		set.record(slice.name)
		current[slice.name] = slice.digest
	}
	for name, record := range set.records {
		current[name] = record.current(current[name])
	}

	s, found := c.caches.services.Get(key.Namespace, key.Name)
	owner, installed := c.caches.namespaces.Get("", c.opts.Pod.Namespace)
	if !found || !installed {
		c.warner.set(key, nil)
		return c.apply(ctx, key, set, current, wanted{})
	}
	withdrawn := c.withdrawn.Load()
	endpoints, warnings := plan(facts{
		service: s, unrouted: c.caches.unroutedIn(s.namespace), policies: c.caches.policySet(s.namespace),
		nodeState: c.opts.Nodes.State, gateway: c.opts.Pod, withdrawn: withdrawn,
	})

	desired := wanted{slices: map[string]*discoveryv1.EndpointSlice{}, untouched: sets.New[string]()}
	var portErr error
	for _, e := range endpoints {
		name := sliceName(s, e)
		if e.undecided {
			desired.untouched.Insert(name)
			continue
		}
		if withdrawn && current[name] == (digest{}) {
			continue
		}
		ports := map[int32]int32{}
		for _, port := range s.tcpPorts {
			to := target{e.pod.uid, e.pod.targetPort(port)}
			if to.port == 0 {
				continue
			}
			// After a failure, more tries would only send more ports into quarantine.
			number, err := c.portFor(ctx, to, set.record(name).held, portErr == nil)
			switch {
			case number != 0:
				ports[to.port] = number
			case errors.Is(err, errTooManyPorts):
				warnings = append(warnings, warnPod(e.pod, reasonNoPort, "The Service %s does not lead to all of this pod's ports", s.name).because(err))
			case err != nil && !errors.Is(err, errNotExposable):
				portErr = err
				warnings = append(warnings, warnService(s, reasonNoPort, "The gateway has no port for some of the Service's offloaded pods").because(err))
			}
		}
		desired.slices[name] = buildSlice(s, e, ports, owner)
	}

	writeErr := c.apply(ctx, key, set, current, desired)
	if writeErr != nil {
		warnings = append(warnings, warnService(s, reasonWriteFailed, "The gateway cannot write the slices of the Service's offloaded pods").because(writeErr))
	}
	if ctx.Err() == nil {
		c.warner.set(key, warnings)
	}
	return cmp.Or(writeErr, portErr)
}

func (c *Controller) portFor(ctx context.Context, to target, held heldPorts, mayOpen bool) (int32, error) {
	if !mayOpen {
		return c.listeners.find(to, held)
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return c.listeners.open(ctx, to, held)
}

// apply writes the slices that differ, and lets go of the ports that they no longer name.
func (c *Controller) apply(ctx context.Context, service cache.ObjectName, set *sliceSet, current map[string]digest, desired wanted) (err error) {
	// The slices that take traffic come first, so that the Service is not left with none in between.
	for _, first := range []bool{true, false} {
		var writes errgroup.Group
		writes.SetLimit(writesPerService)
		for name, record := range set.records {
			slice := desired.slices[name]
			if takesTraffic(slice) != first || desired.untouched.Has(name) {
				continue
			}
			named := portsOf(slice)
			// Only the API server's word frees a port. The cache may lack a slice that names it.
			if digestOf(slice) == current[name] && !record.failed && record.held.Equal(named) {
				continue
			}
			writes.Go(func() error {
				written, err := c.write(ctx, cache.NewObjectName(service.Namespace, name), slice, current[name] != digest{})
				if record.failed = err != nil; record.failed {
					return err
				}
				record.written, record.trustUntil = digestOf(written), time.Now().Add(cacheLag)
				c.listeners.keepOnly(record.held, named)
				return nil
			})
		}
		err = cmp.Or(err, writes.Wait())
	}
	unseen := false
	for name, record := range set.records {
		switch {
		case !record.trustUntil.IsZero():
			unseen = true
		case desired.slices[name] == nil && !desired.untouched.Has(name) && !record.failed:
			delete(set.records, name)
		}
	}
	if unseen {
		c.queue.AddAfter(service, cacheLag) // the cache may never show a write that another undid at once
	}
	return err
}

func takesTraffic(slice *discoveryv1.EndpointSlice) bool {
	return slice != nil && (*slice.Endpoints[0].Conditions.Ready || *slice.Endpoints[0].Conditions.Serving)
}

func portsOf(slice *discoveryv1.EndpointSlice) heldPorts {
	ports := heldPorts{}
	if slice != nil {
		for _, port := range slice.Ports {
			ports.Insert(*port.Port)
		}
	}
	return ports
}

// write deletes the slice if it is nil. It names no resource version, because nobody else's changes are to be kept.
func (c *Controller) write(ctx context.Context, key cache.ObjectName, slice *discoveryv1.EndpointSlice, exists bool) (*discoveryv1.EndpointSlice, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if err := c.opts.ConfirmLead(ctx); err != nil {
		return nil, err
	}
	client := c.opts.Client.DiscoveryV1().EndpointSlices(key.Namespace)
	if slice == nil {
		if err := client.Delete(ctx, key.Name, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
			return nil, err
		}
		return nil, nil
	}
	if exists {
		if written, err := client.Update(ctx, slice, metav1.UpdateOptions{}); !apierrors.IsNotFound(err) {
			return written, err
		}
	}
	written, err := client.Create(ctx, slice, metav1.CreateOptions{})
	switch {
	case apierrors.IsAlreadyExists(err):
		return client.Update(ctx, slice, metav1.UpdateOptions{})
	case apierrors.HasStatusCause(err, v1.NamespaceTerminatingCause):
		return nil, nil
	}
	return written, err
}
