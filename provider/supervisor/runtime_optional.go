package supervisor

import (
	"context"
	"io"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// Checker is a Runtime that decides which pods it can run, usually by adding fields to
// podspec.Supervised. The default refuses every field that only a runtime could honour,
// but for exec probes and hooks under an [Executor], and stdin and tty under an [Attacher].
type Checker interface {
	// Check returns a *provider.Rejection that names each field which the runtime cannot honour.
	Check(pod *v1.Pod) error
}

// NodeDescriber is a Runtime that describes its node. The default describes this host.
type NodeDescriber interface {
	Node(ctx context.Context) (provider.NodeInfo, error)
}

// HealthChecker is a Runtime that depends on a daemon, without which the Node is not ready.
type HealthChecker interface {
	// Unreachable says why no container can be started, if so. It never blocks. Watch
	// reports an empty ID when the answer changes.
	Unreachable() error
}

// Sandboxer is a Runtime whose containers share something that is made for their pod,
// such as a network. Under any other, pods have the host's addresses.
type Sandboxer interface {
	// StartSandbox makes the sandbox, and returns its addresses. The pod's volumes are ready.
	StartSandbox(ctx context.Context, pod *v1.Pod, in provider.Inputs) ([]string, error)
	// HasSandbox reports whether what StartSandbox made is still whole. It is prompt.
	HasSandbox(pod *v1.Pod) bool
	// Addresses returns what StartSandbox did, or nothing if that is no longer known.
	// It is called for a pod whose checkpoint is lost.
	Addresses(pod *v1.Pod) []string
	// StopSandbox ends whatever of the pod still runs, and releases its network and its volumes.
	StopSandbox(ctx context.Context, pod types.UID) error
	// Sandboxes lists the pods that StopSandbox would find anything of.
	Sandboxes() ([]types.UID, error)
}

// SandboxChecker is a Sandboxer whose sandboxes can break under running containers. The
// supervisor then stops the containers, replaces the sandbox and starts them again.
type SandboxChecker interface {
	// SandboxProblem is empty for a sound sandbox. Otherwise it is a sentence for an event,
	// with no full stop. It never blocks, and is called at each step and each call of Node.
	SandboxProblem(pod *v1.Pod, ips []string) string
	// ResetSandbox undoes StartSandbox and keeps the volumes. None of the pod's
	// containers runs, and StartSandbox or StopSandbox follows.
	ResetSandbox(ctx context.Context, pod *v1.Pod) error
}

// SandboxRefresher is a Sandboxer whose sandboxes lack something, such as name servers, if they
// are made while the host's uplink is down.
type SandboxRefresher interface {
	// RefreshSandbox adds it under the running containers, if it can be had by now. It is called for
	// a started sandbox, at least every few seconds, until that is complete. It must be prompt.
	RefreshSandbox(pod *v1.Pod, in provider.Inputs) (complete bool, err error)
}

// VolumePreparer is a Runtime that makes volumes. It must also be a [Checker], to accept them,
// and a [Sandboxer], whose StopSandbox removes them. CreateContainer shows them to the
// container, at the VolumeMounts of [Request.Env].
type VolumePreparer interface {
	// PrepareVolume makes one volume, and is called again at each refresh. For a volume
	// that podspec.HasFiles, it returns the folder that the supervisor is to fill.
	PrepareVolume(ctx context.Context, pod *v1.Pod, spec *v1.Volume, in provider.Inputs) (FileTarget, error)
}

// VolumeSuspender is a VolumePreparer whose volumes need critical pods, such as a CSI driver's, to be unmounted cleanly.
type VolumeSuspender interface {
	// SuspendVolumes is called as the host shuts down, after the ordinary pods have stopped and before the critical ones do.
	SuspendVolumes(ctx context.Context)
}

// FileTarget says where a volume's files go and who owns them.
type FileTarget struct {
	Dir   string
	Owner volume.Owner
}

// LogLocator is a Runtime that chooses where logs go. The default is logs/<uid> in the state directory.
type LogLocator interface {
	// LogDir is the folder for the pod's logs, which need not exist.
	LogDir(pod *v1.Pod) string
	// RemoveLogs may be given a pod of which only the UID is known.
	RemoveLogs(pod *v1.Pod) error
}

// ExitReader is a Runtime that knows more of an exited run than its State.
type ExitReader interface {
	ExitInfo(container Container) ExitInfo
}

// ExitInfo is what an exited run left behind.
type ExitInfo struct {
	// MessageFile is the container's termination message file, at a path that the
	// pod cannot redirect.
	MessageFile string
	// StartError says why the command did not run, if the exit code is proc.StartErrorCode.
	StartError string
	// OOMKilled says that a process of the run was killed for want of memory.
	OOMKilled bool
	// CPUNanoseconds is all that the run used, or zero if that is not known.
	CPUNanoseconds uint64
}

// Cleaner is a Runtime whose runs hold something, such as a root file system, after their exit.
type Cleaner interface {
	// RemoveContainer frees it, before the container's next run is created.
	RemoveContainer(ctx context.Context, container Container) error
}

// EnvRetainer is a Runtime that can restart a container before the pod's first Sync, as when
// the agent has restarted and the API server is away. It also does if an outage leaves a Secret unread.
type EnvRetainer interface {
	// LastEnv returns the whole command line and the variables, as NAME=value, of the
	// container's last run, which has exited and been removed. They may hold the values
	// of Secrets, so keep them in memory or on a tmpfs, never on disk.
	LastEnv(container Container) (args, environ []string, err error)
}

// Recoverer is a Runtime whose runs outlive the supervisor's program.
type Recoverer interface {
	// Runs lists the IDs that Forget has something to drop of, so that a pod whose
	// checkpoint is lost is neither run twice nor left behind.
	Runs() ([]string, error)
	// AwaitStart waits for a start that an earlier program left in flight, and reports
	// whether the run has started.
	AwaitStart(ctx context.Context, id string) (started bool, err error)
}

// Resizer is a Runtime that resizes running containers. Under any other, a resize that
// needs no restart reports an error.
type Resizer interface {
	// Resize gives a running container the resources of its spec.
	Resize(ctx context.Context, container Container) error
}

// Executor is a Runtime that serves `kubectl exec`, exec probes and exec hooks.
type Executor interface {
	// Exec runs a command in the container. A non-zero exit is a *provider.ExitError.
	Exec(ctx context.Context, container Container, command []string, streams provider.Streams) error
}

// Attacher is a Runtime that serves `kubectl attach`.
type Attacher interface {
	// Attach joins streams to the run's main process until that ends.
	Attach(ctx context.Context, id string, streams provider.Streams) error
}

// Dialer is a Runtime that serves `kubectl port-forward` for pods that have a network of
// their own. The supervisor itself dials those that have the host's addresses.
type Dialer interface {
	// Dial connects to a TCP port on the pod's loopback address.
	Dial(ctx context.Context, pod *v1.Pod, port int32) (io.ReadWriteCloser, error)
}

// UsageReader is a Runtime that measures its containers. Under any other, stats cover only the node.
type UsageReader interface {
	// Usage measures running containers, by ID, and leaves out those that have just exited.
	Usage(ctx context.Context, containers []Container) (map[string]Usage, error)
}

// Usage is what a running container consumes.
type Usage struct {
	// CPUNanoseconds counts from the container's start.
	CPUNanoseconds uint64
	// CPUVolatile says that ExitInfo will not know that time, so each reading is saved.
	CPUVolatile bool
	// MemoryBytes includes the page cache, and WorkingSetBytes only what cannot be dropped.
	MemoryBytes, WorkingSetBytes, RSSBytes uint64
	Processes                              uint64
}
