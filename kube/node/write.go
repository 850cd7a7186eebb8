package node

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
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
		c.interrupted = true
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
		return err
	}
	if c.interrupted && c.opts.Reconnected != nil {
		c.opts.Reconnected()
	}
	c.interrupted = false
	return nil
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
		if c.opts.Registered != nil {
			c.opts.Registered()
		}
	}
	c.recordCordon(c.reconciled.Swap(node), node)
	c.warnOfTaint(node)
	c.reportDrivers(d, node)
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

// setRestrictedFields sets, once for each Node object, what the server may refuse: the ID
// that can be set only once, and the labels that only an administrator may set.
func (c *Controller) setRestrictedFields(ctx context.Context, node *v1.Node) error {
	switch want, have := c.opts.ProviderID, node.Spec.ProviderID; {
	case want == "" || want == have:
	case have != "":
		c.opts.Log.Warn("the Node keeps its provider ID, which cannot change; delete the Node to register it afresh",
			"current", have, "configured", want)
	default:
		identified := node.DeepCopy()
		identified.Spec.ProviderID = want
		var err error
		if node, err = c.patch(ctx, node, identified); err != nil {
			return err
		}
	}

	labelled := node.DeepCopy()
	var missing []string
	for _, key := range slices.Sorted(maps.Keys(c.opts.Labels)) {
		want := c.opts.Labels[key]
		if have, ok := node.Labels[key]; isRestricted(key) && (!ok || have != want) {
			labelled.Labels[key] = want
			missing = append(missing, key+"="+want)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	_, err := c.patch(ctx, node, labelled)
	if apierrors.IsForbidden(err) {
		c.opts.Log.Warn("a node may not give itself these labels of VKUBELET_NODE_LABELS; an administrator can",
			"command", fmt.Sprintf("kubectl label node %s --overwrite %s", node.Name, strings.Join(missing, " ")))
		return nil
	}
	return err
}

// ensureTaint gives an existing Node the configured taint before it is made Ready,
// if the agent's credentials allow that. A node's own do not.
func (c *Controller) ensureTaint(ctx context.Context, node *v1.Node) (*v1.Node, error) {
	if c.opts.Untainted || c.opts.TaintCommand(node) == "" {
		return node, nil
	}
	tainted := node.DeepCopy()
	others := slices.DeleteFunc(tainted.Spec.Taints, func(taint v1.Taint) bool { return taint.Key == c.opts.Taint.Key })
	tainted.Spec.Taints = slices.Concat(others, []v1.Taint{c.opts.Taint})
	patched, err := c.patch(ctx, node, tainted)
	if apierrors.IsForbidden(err) {
		return node, nil
	}
	return patched, err
}

// warnOfTaint logs each mismatch once. A node may set its taints only when it registers.
func (c *Controller) warnOfTaint(node *v1.Node) {
	advice := c.opts.TaintCommand(node)
	if advice != "" && advice != c.taintWarning {
		c.opts.Log.Warn("the Node's taint differs from the configuration, and a node may not change it; an administrator can", "command", advice)
	}
	c.taintWarning = advice
}

// TaintCommand returns the command that makes the Node's taint the configured
// one, or nothing if it is.
func (s Settings) TaintCommand(node *v1.Node) string {
	var changes []string
	satisfied := s.Untainted
	for _, taint := range node.Spec.Taints {
		switch {
		case taint.Key != s.Taint.Key:
		case s.Untainted || taint.Effect != s.Taint.Effect:
			changes = append(changes, fmt.Sprintf("%s:%s-", taint.Key, taint.Effect))
		case taint.Value == s.Taint.Value:
			satisfied = true
		}
	}
	if !satisfied {
		changes = append(changes, s.Taint.ToString())
	}
	if len(changes) == 0 {
		return ""
	}
	return fmt.Sprintf("kubectl taint node %s --overwrite %s", node.Name, strings.Join(changes, " "))
}
