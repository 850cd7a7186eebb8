package node

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube"
)

// Holder is who last served a Node.
type Holder string

// The holders, as messages name them.
const (
	Nobody       Holder = "an unknown program"
	ThisAgent    Holder = "this agent"
	OtherAgent   Holder = "another vkubelet agent"
	OtherVirtual Holder = "another virtual kubelet"
	RealKubelet  Holder = "a kubelet"
)

// HolderOf works out from its annotation and version who last served the Node, which may be nil.
func (s Settings) HolderOf(node *v1.Node) Holder {
	if node == nil {
		return Nobody
	}
	id, version := node.Annotations[agentAnnotation], node.Status.NodeInfo.KubeletVersion
	// A kubelet that takes over one of our Nodes keeps its labels and annotations,
	// and shows only in the version.
	foreign := version != "" && !strings.HasSuffix(version, "+"+versionMark)
	switch {
	case foreign && id == "" && node.Labels[TypeLabel] == VirtualType:
		return OtherVirtual
	case foreign:
		return RealKubelet
	case id == "":
		return Nobody
	case id == s.AgentID:
		return ThisAgent
	}
	return OtherAgent
}

// Claim returns once this agent may serve the Node and touch its pods. It fails
// if the Node is a kubelet's or if someone heartbeats for it. Since two hosts'
// clocks may differ, it never reads the age of a heartbeat: it waits for one to
// stay unchanged for a Lease's duration, or for the node controller to mark the Node Unknown.
func (c *Controller) Claim(ctx context.Context) error {
	var watch heartbeatWatch
	return kube.Await(ctx, c.opts.Log, fmt.Sprintf("Node %q to be free", c.opts.Name), func(ctx context.Context) error {
		node, err := c.get(ctx)
		if err != nil {
			watch = heartbeatWatch{} // the outage may have stopped the holder's heartbeat too
			return err
		}
		who := c.opts.HolderOf(node)
		switch {
		case node == nil || who == ThisAgent:
			return nil
		case who == RealKubelet:
			return kube.Final(fmt.Errorf("the Node %q belongs to a kubelet (%s), and vkubelet will not take it over; "+
				"choose another VKUBELET_NODE_NAME or, if that kubelet is gone for good, run: kubectl delete node %[1]s",
				node.Name, node.Status.NodeInfo.KubeletVersion))
		}

		beat, err := c.readHeartbeat(ctx, node)
		if err != nil {
			watch = heartbeatWatch{}
			return err
		}
		left, err := watch.timeLeft(beat, time.Now())
		if err != nil {
			return kube.Final(fmt.Errorf("the Node %q is served by %s: %w; stop that one, or choose another VKUBELET_NODE_NAME", node.Name, who, err))
		}
		if left > 0 {
			return fmt.Errorf("%s served it last; this one takes over if no heartbeat comes in the next %s", who, left.Round(time.Second))
		}

		// The Node gets this agent's ID before any pod is touched, so that a previous holder stops if it comes back.
		claimed := node.DeepCopy()
		c.opts.setHolder(claimed)
		if _, err = c.patch(ctx, node, claimed, "status"); err == nil && who != Nobody {
			c.opts.Log.Info("took over the Node, whose heartbeat had stopped", "from", string(who))
		}
		return err
	})
}

// heartbeat is when a Node's holder last renewed its Lease and its status.
type heartbeat struct {
	lease, status time.Time
	// validFor is how long it shows the holder to be alive, which may be zero.
	validFor time.Duration
}

func (c *Controller) readHeartbeat(ctx context.Context, node *v1.Node) (heartbeat, error) {
	var beat heartbeat
	if ready := findCondition(node, v1.NodeReady); ready != nil {
		if ready.Status == v1.ConditionUnknown {
			return heartbeat{}, nil // the node controller has seen the heartbeat stop
		}
		beat = heartbeat{status: ready.LastHeartbeatTime.Time, validFor: leaseDuration}
	}
	lease, err := c.opts.Client.CoordinationV1().Leases(v1.NamespaceNodeLease).Get(ctx, node.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return beat, nil
	}
	if err != nil {
		return heartbeat{}, err
	}
	if lease.Spec.RenewTime != nil {
		beat.lease, beat.validFor = lease.Spec.RenewTime.Time, leaseDuration
		if seconds := lease.Spec.LeaseDurationSeconds; seconds != nil {
			beat.validFor = max(beat.validFor, time.Duration(*seconds)*time.Second)
		}
	}
	return beat, nil
}

// heartbeatWatch times, by the local clock, how long a heartbeat has not changed.
type heartbeatWatch struct {
	first heartbeat
	since time.Time
}

var errAlive = errors.New("its heartbeat is alive")

func (w *heartbeatWatch) timeLeft(beat heartbeat, now time.Time) (time.Duration, error) {
	if beat.validFor == 0 {
		return 0, nil
	}
	if w.since.IsZero() {
		*w = heartbeatWatch{beat, now}
	}
	renewed := !beat.lease.IsZero() && !beat.lease.Equal(w.first.lease)
	if renewed || !beat.status.Equal(w.first.status) {
		return 0, errAlive
	}
	return beat.validFor - now.Sub(w.since), nil
}
