package node

import (
	"context"
	"errors"
	"fmt"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
)

// staleTries is how often a write is tried on a fresh copy before backing off.
const staleTries = 3

var errTakenOver = errors.New("this agent no longer serves the Node and stops, leaving its pods as they are")

// reconcile makes the server's Node what the agent wants. It starts from the
// watch's copy, and asks the server only when that may be out of date.
func (c *Controller) reconcile(ctx context.Context) error {
	defer c.progress.step()()
	d, node := c.snapshot()
	var err error
	if c.disconnected.Load() {
		if node, err = c.get(ctx); err != nil {
			return err
		}
		c.disconnected.Store(false)
	}
	err = c.write(ctx, d, node)
	for try := 0; try < staleTries && (isStale(err) || try == 0 && errors.Is(err, errTakenOver)); try++ {
		if node, err = c.get(ctx); err == nil {
			err = c.write(ctx, d, node)
		}
	}
	if errors.Is(err, errTakenOver) {
		return kube.Final(err)
	}
	if err != nil {
		c.disconnected.Store(true)
	}
	return err
}

func isStale(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err)
}

func (c *Controller) write(ctx context.Context, d description, server *v1.Node) error {
	if who := c.opts.HolderOf(server); who != Nobody && who != ThisAgent {
		return fmt.Errorf("%s has taken over Node %q: %w", who, d.Name, errTakenOver)
	}
	if server != nil && server.UID != c.uid {
		var err error
		if server, err = c.ensureTaint(ctx, server); err != nil {
			return err
		}
	}
	now := time.Now()
	node := d.compose(server, now)
	if now.Before(c.heartbeatDue) && equality.Semantic.DeepEqual(c.features.asStored(node), server) {
		node = server
	} else {
		d.stampHeartbeat(node, now)
		var err error
		if server == nil {
			node, err = c.opts.Client.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{})
		} else {
			node, err = c.patch(ctx, server, node, "status") // which takes labels and annotations too
		}
		if err != nil {
			return err
		}
		node.ManagedFields = nil
		c.features = lastFeatures{sent: d.info.Features, kept: featuresOf(node)}
		stamp(&c.progress.lastHeartbeat)
		c.scheduleHeartbeat()
		c.recordTransitions(server, node)
	}

	if node.UID != c.uid {
		if err := c.setRestrictedFields(ctx, node); err != nil {
			return err
		}
		c.uid = node.UID
		c.opts.Log.Info("node registered", "existed", server != nil, "ip", d.IP.String(), "port", d.port)
	}
	c.recordCordon(c.reconciled.Swap(node), node)
	c.warnOfTaint(node)
	return nil
}

// get returns nil for a Node that does not exist.
func (c *Controller) get(ctx context.Context) (*v1.Node, error) {
	node, err := c.opts.Client.CoreV1().Nodes().Get(ctx, c.opts.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return node, err
}

// patch sends the difference, on condition that the server still has from. Unlike
// an update, it keeps the fields of a server that is newer than this client.
func (c *Controller) patch(ctx context.Context, from, to *v1.Node, subresource ...string) (*v1.Node, error) {
	patch, err := kube.GuardedPatch(from, to, jsonpatch.CreateMergePatch)
	if err != nil {
		return nil, err
	}
	return c.opts.Client.CoreV1().Nodes().Patch(ctx, to.Name, types.MergePatchType, patch, kube.LenientPatch(), subresource...)
}

func featuresOf(node *v1.Node) provider.Features {
	return provider.Features{Runtime: node.Status.Features, Handlers: node.Status.RuntimeHandlers, Declared: node.Status.DeclaredFeatures}
}

func setFeatures(node *v1.Node, features provider.Features) {
	node.Status.Features, node.Status.RuntimeHandlers, node.Status.DeclaredFeatures = features.Runtime, features.Handlers, features.Declared
}

// lastFeatures is what the last write sent, and what the server kept of that. A server drops
// the features that it is too old for or has turned off. Each heartbeat offers them again.
type lastFeatures struct {
	sent, kept provider.Features
}

// asStored returns the Node as the server would store it.
func (l lastFeatures) asStored(node *v1.Node) *v1.Node {
	if !equality.Semantic.DeepEqual(featuresOf(node), l.sent) {
		return node
	}
	kept := *node
	setFeatures(&kept, l.kept)
	return &kept
}
