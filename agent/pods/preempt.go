package pods

import (
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/agent/admission"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	reasonPreempting  = "Preempting"
	messagePreempting = "Preempted in order to admit critical pod"
)

// preempt makes room for a static pod, which no scheduler does. It returns what Ledger.Admit
// would: the shortage if there is nothing to preempt, and else ErrNotYet until the victims have stopped.
func (s podSync) preempt(node *v1.Node, shortage *provider.Rejection) error {
	victims := s.node.ledger.Victims(s.pod, node.Status.Allocatable)
	if len(victims) == 0 {
		return shortage
	}
	// With no API server, nothing would replace a victim or record why it ended.
	if s.c.api == nil {
		s.log().Warn("starting a static pod although the node is full", "message", shortage.Message)
		s.node.ledger.Reserve(s.pod)
		return nil
	}
	s.log().Info("preempting pods to admit a static pod", "count", len(victims), "message", shortage.Message)
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	for _, uid := range victims {
		if victim := s.c.pods[uid]; victim != nil {
			victim.observed.preempted = true
			s.node.ledger.MarkLeaving(uid)
			s.c.queue.Add(uid)
		}
	}
	return admission.ErrNotYet
}

// failIfPreempted is called as the pod's termination begins.
func (s podSync) failIfPreempted() {
	if s.preempted && s.state.failure == nil {
		s.state.failure = &provider.Rejection{Reason: reasonPreempting, Message: messagePreempting}
		s.event(true, reasonPreempting, messagePreempting)
	}
}
