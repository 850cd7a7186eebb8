package exports

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/cluster/relay"
	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
	"github.com/vkubelet/vkubelet/provider/tunnel"
	"github.com/vkubelet/vkubelet/provider/tunnel/portforward"
)

const (
	forwardTimeout             = 30 * time.Second
	minLinkDelay, maxLinkDelay = 100 * time.Millisecond, 3 * time.Second
)

// relayPod is a running pod of the relay. The mirrors may lead to any of them.
type relayPod struct {
	name string
	// ctx ends when the agent gives the pod up, or with the connection to the remote cluster.
	ctx  context.Context
	stop func()

	// Controller.mu guards these fields.
	serving bool
	// link is nil until the relay has taken a table from it, and err is why the last one ended.
	link         *relay.Link
	tableVersion int
	err          error
}

// syncLinks keeps a link to each of the pods that runs.
func (c *Controller) syncLinks(ctx, connection context.Context, pods []*v1.Pod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.relays
	c.relays = map[types.UID]*relayPod{}
	for _, pod := range pods {
		if !isRunning(pod) {
			continue
		}
		r := before[pod.UID]
		if r != nil && r.ctx.Err() == nil {
			delete(before, pod.UID)
		} else {
			r = &relayPod{name: pod.Name}
			r.ctx, r.stop = remoteapi.Bind(ctx, connection, 0)
			c.links.Go(func() { c.stayLinked(r, func(ctx context.Context) (net.Conn, error) { return c.forward(ctx, pod) }) })
		}
		r.serving = isServing(pod)
		c.relays[pod.UID] = r
	}
	for _, r := range before {
		r.stop()
	}
}

func (c *Controller) forward(ctx context.Context, pod *v1.Pod) (net.Conn, error) {
	target := c.opts.Client.Core.RESTClient().Get().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("portforward").URL()
	return portforward.Dial(ctx, c.opts.Client.Config, target, relay.LinkPort)
}

// stayLinked makes one link after another. The connection that dial returns lasts no longer than its context.
func (c *Controller) stayLinked(r *relayPod, dial func(context.Context) (net.Conn, error)) {
	initial := wait.Backoff{Duration: minLinkDelay, Factor: 2, Cap: maxLinkDelay, Steps: math.MaxInt}
	for backoff := initial; r.ctx.Err() == nil; sleep(r.ctx, backoff.Step()) {
		began := time.Now()
		err := c.runLink(r, dial)
		if time.Since(began) > maxLinkDelay {
			backoff = initial
		}
		c.mu.Lock()
		// A relay that is starting or stopping is not expected to answer. Only the first error
		// is kept, as the text of later ones varies, and each would be written to every waiting pod.
		if r.serving && r.err == nil && r.ctx.Err() == nil {
			c.opts.Log.Warn("no link to the relay; retrying", "pod", r.name, "error", err)
			r.err = err
			c.wakeLocked()
		}
		r.link = nil
		c.mu.Unlock()
	}
}

// runLink returns why the link has ended.
func (c *Controller) runLink(r *relayPod, dial func(context.Context) (net.Conn, error)) error {
	ctx, cancel := context.WithCancelCause(r.ctx)
	defer cancel(nil)
	timeout := time.AfterFunc(forwardTimeout, func() { cancel(errors.New("the port-forward got no answer")) })
	conn, err := dial(ctx)
	timeout.Stop()
	if err != nil {
		return err
	}
	link, err := relay.Connect(ctx, conn)
	if err != nil {
		return err
	}
	var serving sync.WaitGroup
	defer serving.Wait()
	defer link.Close()
	serving.Go(func() { cancel(tunnel.Serve(link.Session, c.serveCaller)) })

	for {
		c.mu.Lock()
		table := relay.Table{Exports: c.view.table}
		for _, p := range c.pods {
			if !p.hostNetwork {
				table.Pods = append(table.Pods, p.addresses...)
			}
		}
		version, changed := c.tableVersion, c.changed
		c.mu.Unlock()
		if err := link.Push(ctx, table); err != nil {
			return fmt.Errorf("send the relay its table: %w", err)
		}
		c.mu.Lock()
		if r.link == nil {
			c.opts.Log.Info("linked to the relay", "pod", r.name)
		}
		r.link, r.tableVersion, r.err = &link, version, nil
		c.wakeLocked()
		c.mu.Unlock()

		sleep(ctx, passPause)
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
