package cluster

import (
	"maps"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/tools/cache"
)

// surveyPause is the least time between two changes of the Node's capacity.
const surveyPause = 2 * time.Second

// survey follows the remote cluster's free capacity for the length of a session.
type survey struct {
	c                          *cluster
	s                          *session
	nodes, tenants             cache.Store
	nodesSynced, tenantsSynced cache.DoneChecker
	changed                    chan struct{}
}

func (c *cluster) startSurvey(s *session) *survey {
	v := &survey{c: c, s: s, changed: make(chan struct{}, 1)}
	v.nodes, v.nodesSynced = watchOf[*v1.Node, *remoteNode]{
		resource: "nodes", labels: labels.Set(c.options.NodeSelector).String(), example: &v1.Node{}, trim: trimNode, broken: s.fail,
		same: func(a, b *remoteNode) bool {
			return a.usable == b.usable && a.platform == b.platform && equality.Semantic.DeepEqual(a.allocatable, b.allocatable)
		},
		handle: func(*remoteNode, change) { v.outdate() },
	}.start(s.ctx, c)
	v.tenants, v.tenantsSynced = watchOf[*v1.Pod, *tenant]{
		resource: "pods", fields: "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed", example: &v1.Pod{}, trim: c.owner.trimTenant, broken: s.fail,
		same: func(a, b *tenant) bool {
			return a.node == b.node && a.ours == b.ours && maps.Equal(a.requests, b.requests)
		},
		handle: func(*tenant, change) { v.outdate() },
	}.start(s.ctx, c)
	return v
}

func (v *survey) outdate() {
	select {
	case v.changed <- struct{}{}:
	default:
	}
}

func (v *survey) run(counted func()) {
	if !cache.WaitFor(v.s.ctx, "", v.tenantsSynced) {
		return
	}
	for {
		capacity := capacityOf(v.choosePlatform(), contentOf[*remoteNode](v.nodes), contentOf[*tenant](v.tenants))
		v.c.mu.Lock()
		if !equality.Semantic.DeepEqual(capacity, v.c.capacity) {
			v.c.capacity = capacity
			v.c.host.Observer.NodeChanged()
		}
		v.c.mu.Unlock()
		counted()
		select {
		case <-v.s.ctx.Done():
			return
		case <-time.After(surveyPause):
		}
		select {
		case <-v.s.ctx.Done():
			return
		case <-v.changed:
		}
	}
}

func (v *survey) choosePlatform() platform {
	nodes := contentOf[*remoteNode](v.nodes)
	v.c.mu.Lock()
	defer v.c.mu.Unlock()
	if chosen := commonPlatform(v.c.platform, nodes); chosen != v.c.platform {
		v.c.platform = chosen
		v.c.host.Observer.NodeChanged()
	}
	return v.c.platform
}

// nodeSelector keeps a remote pod to the nodes that the home Node stands for.
func (c *cluster) nodeSelector() map[string]string {
	c.mu.Lock()
	defer c.mu.Unlock()
	selector := map[string]string{v1.LabelOSStable: c.platform.os, v1.LabelArchStable: c.platform.arch}
	maps.DeleteFunc(selector, func(_, value string) bool { return value == "" })
	maps.Copy(selector, c.options.NodeSelector)
	return selector
}

func contentOf[T any](store cache.Store) []T {
	objects := store.List()
	typed := make([]T, len(objects))
	for i, object := range objects {
		typed[i] = object.(T)
	}
	return typed
}
