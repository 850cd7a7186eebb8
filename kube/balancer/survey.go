package balancer

import (
	"context"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// After a plan the next waits restFactor times as long as it took, so that a large
// and busy cluster costs each agent a part of one core, and not all of it.
const restFactor, longestRest = 9, 3 * time.Second

// surveyKey stands in the queue for a new plan: a Service's address can depend on any other.
func surveyKey() types.NamespacedName { return types.NamespacedName{} }

// survey queues the steps and gives the warnings that are new.
func (c *controller) survey(ctx context.Context) error {
	began := time.Now()
	v := newView(c.members.all(), c.services.all(), c.slices.all())
	v.ipvs = c.Backend == nil && hostUsesIPVS()
	due := v.plan().dueFrom(c.Node, c.Namespace)
	warnings := v.warningsFrom(c.Node, c.Namespace, c.pods.all())
	pause := min(restFactor*time.Since(began), longestRest)
	defer kube.Sleep(ctx, pause)

	var before plan
	if last := c.due.Load(); last != nil {
		before = *last
	}
	news := maps.Clone(warnings)
	maps.DeleteFunc(news, func(id string, _ warning) bool { return c.warned.Has(id) })
	restsOnNodes := len(news) > 0
	for key, s := range due {
		restsOnNodes = restsOnNodes || !s.needsBackend() && !s.same(before[key])
	}
	if restsOnNodes {
		if err := c.confirmMembers(ctx, v.members); err != nil {
			return err
		}
	}
	c.due.Store(&due)
	c.enqueue(before, due)
	c.warned = sets.KeySet(warnings)
	for _, w := range news {
		c.Event(w.service, v1.EventTypeWarning, string(w.reason), "the Service "+w.problem+"; "+w.remedy)
	}
	return nil
}

// confirmMembers asks the server, because an agent whose watch of Nodes lags could take
// itself for the writer, and undo the real one's work.
func (c *controller) confirmMembers(ctx context.Context, watched []*member) error {
	members, err := nodeSource(c.Client).list(ctx)
	if err == nil && !slices.EqualFunc(watched, sortMembers(members), (*member).same) {
		return provider.ErrAgain
	}
	return err
}

func (c *controller) enqueue(before, due plan) {
	for key, s := range due {
		switch last := before[key]; {
		case s.same(last):
		case s.needsBackend() && s.sameWish(last):
			// As a rule this is the echo of our own write, which must not cut a failure's back-off short.
			c.queue.AddRateLimited(key)
		default:
			c.queue.Add(key)
		}
	}
	for key, s := range before {
		if _, kept := due[key]; !kept && s.action != publish {
			c.queue.Add(key) // it may have left a mirror
		}
	}
}
