package node

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// setRestrictedFields sets, once for each Node object, what the server may refuse: the ID
// that can be set only once, and the labels that only an administrator may set.
func (c *Controller) setRestrictedFields(ctx context.Context, node *v1.Node) error {
	switch want, have := c.opts.ProviderID, node.Spec.ProviderID; {
	case want == "" || want == have:
	case have != "":
		c.opts.Log.Warn("the Node keeps its provider ID, which cannot change; delete the Node to register it afresh",
			"providerID", have, "configuredProviderID", want)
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
