package provider

import v1 "k8s.io/api/core/v1"

// Event is something that `kubectl describe pod` should show.
type Event struct {
	Pod *v1.Pod
	// Container names the container concerned; empty for the pod as a whole.
	Container string
	Warning   bool
	Reason    string
	Message   string
}
