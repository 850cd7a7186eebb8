// Package provider is the contract between the agent and whatever runs its pods.
//
// The agent owns admission, deadlines, pod conditions, retries and every write
// to the API server. A provider owns containers only.
//
// A provider is declared by a [Kind], which a program passes to cli.Main. The Kind's
// [Settings] open a [Provider]. There are two ways to get one:
//
//   - Implement Provider, for a backend that takes whole pods.
//   - Implement supervisor.Runtime, for one that only starts and stops containers. The
//     supervisor adds restarts, probes, init containers and hooks.
//
// A Provider serves more of the kubelet API if it is also a [LogReader], an [Executor], an
// [Attacher], a [Dialer] or a [StatsReader]. Package providertest checks the contract.
package provider

import (
	"context"
	"errors"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Provider runs the pods of one node.
//
// Sync, Stop and Remove are idempotent and prompt: slow work goes on in the
// background and ends in Observer.PodChanged. Calls for one pod UID never
// overlap; calls for different UIDs do. The agent retries every error for ever
// with back-off, except a *Rejection. Pods are shared and must not be modified.
type Provider interface {
	// Run does the provider's background work until ctx ends, then releases what
	// the provider holds. Returning stops no pod. The other methods work from
	// Open on, and need not wait for Run to be called.
	Run(ctx context.Context) error

	// Node describes the machine or backend as it is now.
	Node(ctx context.Context) (NodeInfo, error)

	// Check returns a *Rejection if the pod asks for something that this provider
	// cannot honour. It depends on the pod and the configuration alone.
	Check(pod *v1.Pod) error

	// List returns every pod that the provider holds anything for, or an error.
	// It is never partial: the agent removes the listed pods that it cannot find.
	// Start-up waits for an answer, unless the error is ErrUnreachable.
	List(ctx context.Context) ([]types.UID, error)

	// Sync moves the pod towards its spec and reports where it stands. It adopts
	// work that an earlier agent started. It is not called again after Stop.
	Sync(ctx context.Context, pod *v1.Pod, in Inputs) (Status, error)

	// Stop ends the pod's containers, gracefully until by and by force after it.
	// The agent repeats it until the status is Finished; an earlier by shortens
	// the wait, and a later one never extends it. A pod that the provider does not
	// know is Finished at once. Of a pod that left the API server unseen, only the
	// UID is set.
	Stop(ctx context.Context, pod *v1.Pod, by time.Time) (Status, error)

	// Remove deletes all that is left of a Finished pod, its logs included.
	Remove(ctx context.Context, uid types.UID) error
}

// Open makes a provider, and finds again what it ran before the agent restarted.
// ctx bounds the opening only.
type Open func(ctx context.Context, host Host) (Provider, error)

// Host is what the agent gives a provider.
//
// A provider that is [Capabilities.HostLocal] may be opened before the API server has
// answered, unless it waits for a ClusterID. Until the agent has claimed the Node, the lists
// here are the last known ones or nil, Journal fails, and events are held back. Until then Sync is
// called only for static pods and, on an [OfflineRunner], for the pods that come back offline.
type Host struct {
	NodeName string
	// ClusterID identifies the agent's cluster, and is a valid label value.
	// It may be empty unless the provider declares [Capabilities.NeedsClusterID].
	ClusterID string
	// StateDir is absolute, locked by this agent and of the current format.
	StateDir string

	// NodeIPs returns the Node's addresses, which are those of a pod on the host's
	// network: one, or one of each IP family. It never blocks.
	NodeIPs func() []string
	// PodCIDRs returns the ranges that the cluster has given the Node so far, and
	// never blocks. A call of Node follows each change.
	PodCIDRs func() []string
	// Pods returns the pods that are bound to the Node. Services returns the cluster's
	// Services, with only their names, cluster IPs and ports. Neither blocks, and what
	// they point to must not be modified.
	Pods     func() []*v1.Pod
	Services func() []*v1.Service
	// Offline reports whether the agent has found that it cannot use the API server. Unless it
	// has, a Sync or a Stop is to be expected for every pod. It never blocks, and may be nil.
	Offline func() bool
	// Exports is nil unless the provider is [Capabilities.Remote], and its pods are to reach Services through the gateway.
	Exports Exports
	// Storage is nil unless the provider declares [Capabilities.VolumeClaims].
	Storage Storage

	Log      *slog.Logger
	Observer Observer
	Journal  Journal
}

// ErrUnreachable is wrapped by the errors of a provider whose backend does not answer.
var ErrUnreachable = errors.New("the backend is unreachable")

// ErrNoCluster is wrapped by the errors of [Storage] while the agent has yet to reach the API server.
var ErrNoCluster = errors.New("the API server has not answered yet")

// ErrUnread is wrapped by the errors of [Inputs], and of a container's start, for a ConfigMap or
// a Secret that could not be read. The object's name follows its text.
var ErrUnread = errors.New("couldn't get")

// Observer receives a provider's notifications. Its methods never block, and may be called
// from any goroutine, with locks held.
type Observer interface {
	// PodChanged asks for another Sync or Stop of the pod.
	PodChanged(uid types.UID)
	// NodeChanged asks for another call of Node.
	NodeChanged()
	// Event records a Kubernetes event about a pod.
	Event(Event)
}

// ReasonUnsupportedField is that of a Rejection for a field that a kubelet would honour.
// A controller would replace such a pod at once and without end, so unless it is a
// Job's, it stays Pending for five minutes before it fails.
const ReasonUnsupportedField = "UnsupportedField"

// ReasonSubmissionRefused is that of a Rejection by a backend which would refuse
// the pod's replacement too. The pod fails as late as with ReasonUnsupportedField.
const ReasonSubmissionRefused = "SubmissionRefused"

// Rejection says that a pod can never run here. It fails the pod, except a
// DaemonSet's, which stays Pending so that its controller makes no other.
type Rejection struct {
	// Reason is one CamelCase word, for the pod's status and the event.
	Reason string
	// Message names the field at fault.
	Message string
	// Local is set if another node of this provider might accept the pod, having
	// other settings or another host.
	Local bool
}

func (r *Rejection) Error() string { return r.Message }

// Event is something that `kubectl describe pod` should show.
type Event struct {
	Pod *v1.Pod
	// Container names the container concerned; empty for the pod as a whole.
	Container string
	Warning   bool
	Reason    string
	Message   string
}
