package doctor

import (
	"context"
	"slices"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/kube/node"
)

const (
	checkTaint checkName = "taint"

	// readTheLog is the advice where only the agent knows more.
	readTheLog = "read what the agent says: journalctl -u vkubelet -n 50"
)

// judgeNode checks whose the Node is, its conditions and its taint. It returns the
// Node if this agent is running and serves it.
func (c *apiServer) judgeNode(ctx context.Context, settings node.Settings, running bool) (*v1.Node, findings) {
	name := settings.Name
	object, err := c.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err) && running:
		return nil, findings{checkNode.Fail("the agent is running, but has not registered %s", name).Fix(readTheLog)}
	case apierrors.IsNotFound(err):
		return nil, findings{checkNode.OK("the name %s is free; the agent will register it", name)}
	case apierrors.IsForbidden(err):
		return nil, findings{checkNode.Skip("these credentials may not read it")}
	case err != nil:
		return nil, findings{checkNode.Fail("cannot read %s: %v", name, err).Fix(fixServer)}
	}

	var ready v1.NodeCondition
	if i := slices.IndexFunc(object.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady }); i >= 0 {
		ready = object.Status.Conditions[i]
	}
	holder := settings.HolderOf(object)
	ours := holder == node.ThisAgent
	var found findings
	switch {
	case holder == node.RealKubelet:
		return nil, findings{checkNode.Fail("%s belongs to a kubelet (%s)", name, object.Status.NodeInfo.KubeletVersion).
			Fix("choose another VKUBELET_NODE_NAME or, if that kubelet is gone for good: kubectl delete node %s", name)}
	case !ours && (ready.Status == v1.ConditionTrue || ready.Status == v1.ConditionFalse):
		return nil, findings{checkNode.Fail("%s is served by another agent, or by this one with another address or state directory", name).
			Fix("stop that agent, after which this one takes over within a minute, or choose another VKUBELET_NODE_NAME")}
	case !ours:
		found = append(found, checkNode.OK("nothing serves %s; the agent will take it over", name))
	case !running:
		found = append(found, checkNode.Warn("%s is this agent's, which is not running", name).Fix("systemctl start vkubelet"))
	default:
		found = judgeConditions(object, ready)
	}
	found = append(found, judgeTaint(object, settings))
	if !ours || !running {
		return nil, found
	}
	return object, found
}

func judgeConditions(object *v1.Node, ready v1.NodeCondition) findings {
	var found findings
	switch ready.Status {
	case v1.ConditionTrue:
		found = append(found, checkNode.OK("%s is Ready, and served by this agent", object.Name))
	case v1.ConditionFalse:
		// A provider words its reason as "what is wrong: what to do".
		found = append(found, checkNode.Fail("%s is not Ready: %s", object.Name, ready.Message).
			Fix("do as that says; the agent needs a restart only for a new setting"))
	default:
		found = append(found, checkNode.Fail("the agent is running, but its heartbeat does not arrive: %s", ready.Message).Fix(readTheLog))
	}
	for _, kind := range node.Pressure(object) {
		found = append(found, checkNode.Warn("it has %s, so it refuses and evicts pods", kind).
			Fix("free some of that resource on this host; the limits are VKUBELET_EVICTION_MEMORY and VKUBELET_EVICTION_DISK"))
	}
	for _, c := range object.Status.Conditions {
		if c.Type == v1.NodeNetworkUnavailable && c.Status == v1.ConditionTrue {
			found = append(found, checkNode.Warn("it gets no new pods: %s", c.Message).Fix("mend that; the agent notices by itself"))
		}
	}
	if object.Spec.Unschedulable {
		found = append(found, checkNode.Warn("it is cordoned").Fix("kubectl uncordon %s", object.Name))
	}
	return found
}

func judgeTaint(object *v1.Node, settings node.Settings) finding {
	switch command := settings.TaintCommand(object); {
	case command != "":
		return checkTaint.Warn("the Node's differs from the configuration, and a node may not change its own").Fix("%s", command)
	case settings.Untainted:
		return checkTaint.OK("none, as configured")
	}
	return checkTaint.OK("%s, which pods must tolerate to run here", settings.Taint.ToString())
}
