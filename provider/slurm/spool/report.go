package spool

import (
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// Report is where a job stands. The job keeps the latest one in its folder, and sends it over the link.
type Report struct {
	// Revision grows with each change.
	Revision  int64     `json:"revision"`
	JobID     string    `json:"jobID"`
	Host      string    `json:"host"`
	StartedAt time.Time `json:"startedAt"`

	// Status is the supervisor's. Its PodIPs are the pod's own, routed or not.
	Status provider.Status `json:"status"`
	// Events are the latest ones, oldest first.
	Events []Event `json:"events,omitempty"`
	// Delivered is the Sequence of the last event that an agent has had by the link.
	Delivered int64 `json:"delivered,omitempty"`

	// Stopping is set once something other than the containers' own exits has begun to end the pod.
	Stopping Cause `json:"stopping,omitempty"`
	// Message gives the details of CauseUnsupported and CauseBroken.
	Message string `json:"message,omitempty"`
	// Final says that nothing of the pod runs, that its logs are whole, and that no Report follows.
	Final bool `json:"final,omitempty"`
}

// Cause is why a job ends its pod.
type Cause string

const (
	// CauseStop is the agent's request, in Manifest.StopBy.
	CauseStop Cause = "Stop"
	// CauseDeadline is Manifest.Deadline.
	CauseDeadline Cause = "Deadline"
	// CauseTimeLimit is the approach of the job's time limit.
	CauseTimeLimit Cause = "TimeLimit"
	// CauseSignal is a signal from Slurm, which alone knows why it sent one.
	CauseSignal Cause = "Signal"
	// CauseUnsupported says that the compute node lacks something which the pod needs.
	CauseUnsupported Cause = "Unsupported"
	// CauseBroken says that the job's own program has failed.
	CauseBroken Cause = "Broken"
)

// Event is a provider.Event of the job's pod.
type Event struct {
	// Sequence counts the job's events from one.
	Sequence  int64  `json:"sequence"`
	Container string `json:"container,omitempty"`
	Warning   bool   `json:"warning,omitempty"`
	Reason    string `json:"reason"`
	Message   string `json:"message"`
}
